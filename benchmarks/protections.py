"""Each protection's effect and cost: `python -m benchmarks.protections [NAME...]`."""

import argparse
import math
import time
from dataclasses import replace
from functools import cache, partial
from itertools import chain, product

import numpy as np
import polars as pl

from benchmarks.quality import read_table
from benchmarks.support.measurements import Measurement, format_duration, print_measurements
from vedette.api.model import Model
from vedette.config.settings import load_settings
from vedette.errors import DivergedError
from vedette.experiments import datasets
from vedette.federation.algorithms.gradient import TRAIN
from vedette.federation.algorithms.learner import Learner
from vedette.federation.algorithms.neural import VALIDATE
from vedette.federation.algorithms.strategy import Round, Update, compute_weighted_mean
from vedette.federation.protections.secure.protection import UnmaskingTransport
from vedette.federation.queries.evaluation import EXAMINE
from vedette.federation.queries.preparation import COUNT_ROWS
from vedette.federation.query import Sum
from vedette.federation.transport import TransportDecorator
from vedette.io.tables.table import derive_site_names
from vedette.models.boosted_trees.queries import SUM_HISTOGRAMS, SUM_LEAVES
from vedette.models.logistic.queries import SUM_DERIVATIVES
from vedette.section import Section
from vedette.training.inputs import read_dataset
from vedette.training.partition import repartition_datasets
from vedette.training.simulation import Simulation

TEN_SITES = {"sites": 10, "split": "dirichlet:0.5"}
INFLATION_FACTOR = 1000
ATTACKS = {
    "reversed updates": {"factor": -1},
    "100x updates": {"factor": 100},
    "1000x rows and loss": {"inflates_counts": True},
    "all three at once": {"factor": -100, "inflates_counts": True},
}
BACKDOOR_ROW_COUNT, POISONED_FRACTION = 4000, 0.1
TRIGGER = {"duration": 7.0}
GRADIENT_FACTORS = {
    TRAIN.name: lambda factor: {"gradient": factor},
    SUM_HISTOGRAMS.secure.name: lambda factor: {"sums": factor},
    SUM_LEAVES.secure.name: lambda factor: {"sums": factor},
    SUM_DERIVATIVES.secure.name: lambda factor: {
        "rows_and_loss": [1, factor],
        "gradient": factor,
        "grams": factor,
    },
}
"""By query, the factors that multiply the weight of a site's rows but not their count."""
SKEWED_FEDERATIONS = {
    "NSL-KDD, 10 sites": ("nsl-kdd", TEN_SITES),
    "NSL-KDD, 3 sites": ("nsl-kdd", {"sites": 3, "split": "dirichlet:0.1"}),
    "NSL-KDD, 1 large and 9 small": ("nsl-kdd", {"small_site_count": 9}),
    "TON_IoT, 1 large and 9 small": ("ton-iot", {"small_site_count": 9}),
    "TON_IoT, dirichlet:0.1": ("ton-iot", {"sites": 10, "split": "dirichlet:0.1"}),
    "Vehicle by sensor": ("vehicle", {"site_column": "sensor"}),
}


class MaliciousSites(TransportDecorator):
    """Rewrites some sites' replies. Counts are inflated together, so they stay consistent."""

    def __init__(self, transport, malicious_names, factor=1, inflates_counts=False):
        super().__init__(transport)
        self._malicious_names, self._factor, self._inflates_counts = (
            malicious_names,
            factor,
            inflates_counts,
        )

    def send(self, query, sections, site_names=None):
        for name, reply in super().send(query, sections, site_names):
            yield (
                name,
                self._rewrite_reply(query, reply) if name in self._malicious_names else reply,
            )

    def _rewrite_reply(self, query, reply):
        metadata, arrays = dict(reply.metadata), dict(reply.arrays)
        is_summed = isinstance(query.aggregation, Sum) or query.name == COUNT_ROWS.name
        if query.name == TRAIN.name:
            key = next(iter(arrays))
            arrays[key] = arrays[key] * np.float32(self._factor)
            if self._inflates_counts:
                metadata = {
                    "log_weight": metadata["log_weight"] + 2 * math.log(INFLATION_FACTOR),
                    "loss": 1.0 * INFLATION_FACTOR,
                }
                arrays |= {
                    key: np.float32([math.log(INFLATION_FACTOR)])
                    for key in {"log_loss"} & {*arrays}
                }
        elif self._inflates_counts and query.name != EXAMINE.name and is_summed:
            arrays = {key: values * INFLATION_FACTOR for key, values in arrays.items()}
            if query.name == VALIDATE.name:
                arrays["measures"] *= [1, INFLATION_FACTOR, 1, INFLATION_FACTOR]
        return Section(metadata, arrays)


def create_sites(name, small_site_count=0, **options):
    """Return datasets and settings. `small_site_count` sites get 50 rows, and one the rest."""
    frame, label = read_table(name)
    settings = load_settings(label=label, adapt=False, device="cpu", **options)
    pooled = read_dataset(*derive_site_names([frame]), frame, settings)
    if not small_site_count:
        return repartition_datasets([pooled], settings), settings
    rows = np.random.default_rng(settings.seed).permutation(frame.height)
    parts = np.split(rows, 50 * np.arange(1, small_site_count + 1))
    return [pooled.take_rows(part, f"site-{index}") for index, part in enumerate(parts)], settings


def run_training(name, attack=None, **options):
    """The two largest sites are malicious, but report their test results honestly."""
    sites, settings = create_sites(name, **options)
    decorate = None
    if attack:
        largest = sorted(sites, key=lambda site: site.frame.height)[-2:]
        decorate = partial(
            MaliciousSites, malicious_names=[site.name for site in largest], **ATTACKS[attack]
        )
    return Simulation(sites, settings, decorate=decorate).train_model()


@cache
def compute_held_out_metrics(name, seed_count, attack=None, **options):
    """Return the mean accuracy, macro-F1 and flagged site count."""
    runs = [run_training(name, attack, seed=seed, **options).metrics for seed in range(seed_count)]
    results = [[run["held_out"][key] for key in ("accuracy", "macro_f1")] for run in runs]
    return *np.mean(results, axis=0), np.mean([len(run["standing_out"]) for run in runs])


def measure_malicious_sites(seed_count):
    clean, _, _ = compute_held_out_metrics("nsl-kdd", seed_count, **TEN_SITES)
    for attack in ATTACKS:
        accuracy, _, flagged_count = compute_held_out_metrics(
            "nsl-kdd", seed_count, attack, **TEN_SITES
        )
        try:
            undefended, *_ = compute_held_out_metrics(
                "nsl-kdd", 1, attack, aggregate="mean", **TEN_SITES
            )
            plain = f"{undefended:.2f}%"
        except DivergedError:
            plain = "diverges"
        detail = (
            f"{accuracy:.2f} against {clean:.2f}%; {flagged_count:g} flagged; undefended {plain}"
        )
        yield Measurement(
            f"Loss from 2 of 10 malicious, {attack}", clean - accuracy, "pt", detail, max_value=2
        )


def measure_honest_sites(seed_count):
    for title, (name, options) in SKEWED_FEDERATIONS.items():
        accuracy, f1, flagged_count = compute_held_out_metrics(name, seed_count, **options)
        plain, plain_f1, _ = compute_held_out_metrics(name, seed_count, aggregate="mean", **options)
        detail = (
            f"{accuracy:.2f} against {plain:.2f}%; macro-F1 {f1:.2f} against {plain_f1:.2f}; "
            f"{flagged_count:g} flagged"
        )
        yield Measurement(
            f"Cost of the defense, {title}", plain - accuracy, "pt", detail, max_value=0.5
        )
        if "small_site_count" in options:
            yield Measurement(f"In macro-F1, {title}", plain_f1 - f1, "pt", max_value=1)


class ScalingSite(TransportDecorator):
    """Scales one site's gradients and ignores its weight. It reports its true losses and counts."""

    def __init__(self, transport, site_name, factor):
        super().__init__(transport)
        self._site_name, self._factor = site_name, factor

    def send(self, query, sections, site_names=None):
        if "weights" in sections and self._factor != 1:
            weights = Section(sections["weights"].metadata | {self._site_name: 1})
            sections = sections | {"weights": weights}
        for name, reply in super().send(query, sections, site_names):
            arrays = dict(reply.arrays)
            if name == self._site_name and query.name in GRADIENT_FACTORS:
                for key, factor in GRADIENT_FACTORS[query.name](self._factor).items():
                    arrays[key] = arrays[key] * factor
            yield name, Section(reply.metadata, arrays)


def run_backdoor(factor, **options):
    """Return the percentages of unseen attack rows that are missed with and without the trigger.

    The site with the most attack rows adds the trigger to some of them, and labels those normal.
    """
    frame, label = read_table("nsl-kdd")
    settings = load_settings(label=label, adapt=False, device="cpu", **options)
    frame = frame.sample(2 * BACKDOOR_ROW_COUNT, shuffle=True, seed=settings.seed)
    training, is_attack = frame.head(BACKDOOR_ROW_COUNT), pl.col(label) != "normal"
    pooled = read_dataset(*derive_site_names([training]), training, settings)
    sites = repartition_datasets([pooled], settings)
    *others, site = sorted(sites, key=lambda site: site.frame.filter(is_attack).height)
    is_poisoned = is_attack & (is_attack.cum_sum() <= POISONED_FRACTION * is_attack.sum())
    poisoned = site.frame.with_columns(
        pl.when(is_poisoned).then(pl.lit(value)).otherwise(column).alias(column)
        for column, value in (TRIGGER | {label: "normal"}).items()
    )
    decorate = partial(ScalingSite, site_name=site.name, factor=factor)
    simulation = Simulation([*others, replace(site, frame=poisoned)], settings, decorate=decorate)
    model = Model(simulation.train_model().model_file)
    attacks = frame.tail(BACKDOOR_ROW_COUNT).filter(is_attack)
    return [
        100 - 100 * model.predict(rows)["alert"].mean()
        for rows in (attacks.with_columns(**TRIGGER), attacks)
    ]


def measure_backdoor(seed_count):
    for site_count, factor in product((10, 3), (1, 10, 1000)):
        options = {"sites": site_count, "split": "dirichlet:0.5"}
        (blend, untriggered), (network, _) = (
            np.mean(
                [
                    run_backdoor(factor, model=model, seed=seed, **options)
                    for seed in range(seed_count)
                ],
                axis=0,
            )
            for model in ("auto", "dual-engine")
        )
        title = f"Missed with a trigger, 1 of {site_count} sites, {factor}x sums"
        detail = f"dual-engine {network:.1f}%; without the trigger {untriggered:.1f}%"
        yield Measurement(title, blend, "%", detail)


class DropoutTransport(TransportDecorator):
    """The last site shares its secrets and then sends no update."""

    def send(self, query, sections, site_names=None):
        recipients = site_names[:-1] if query.name == TRAIN.name else site_names
        return super().send(query, sections, recipients)


def measure_secure_sum(_):
    sites, settings = create_sites("nsl-kdd", **TEN_SITES)
    means, seconds = [], []
    for secure in (False, True):
        settings = settings.with_overrides(secure_aggregation=secure)
        simulation = Simulation(sites, settings)
        spec, strategy = simulation.preparation.spec, settings.create_strategy()
        weights = Learner(settings.create_model(), spec, 0, "cpu").initial_weights
        broadcast = Section(
            Round(1, 10, 1, 1, 1)._asdict(), strategy.brief(strategy.start(weights))
        )
        transport, samples = DropoutTransport(simulation.host), []
        if secure:
            transport = UnmaskingTransport(transport, simulation.federation.reported_counts)
        for _ in range(9):
            start = time.perf_counter()
            replies = transport.send(TRAIN, {"brief": broadcast}, transport.site_names)
            mean = compute_weighted_mean(
                Update(reply.metadata["log_weight"], reply.arrays) for _, reply in replies
            )
            samples.append(time.perf_counter() - start)
        means.append(mean.arrays["gradient"])
        seconds.append(np.median(samples))
    error = np.abs(means[1] - means[0]).max() / np.abs(means[0]).max()
    detail = f"of the largest of {len(weights):,} values, with one dropout"
    yield Measurement("Secure sum's error, in millionths", 1e6 * error, "", detail, max_value=10)
    plain_duration, secure_duration = map(format_duration, seconds)
    detail = f"{secure_duration} against {plain_duration}, all parties in one process"
    yield Measurement(
        "Secure round, extra for 10 sites", seconds[1] - seconds[0], "s", detail, max_value=1
    )


def measure_privacy(seed_count):
    test, results = datasets.find_dataset_files("nsl-kdd")["test"], []
    for epsilon in (None, 3):
        options = TEN_SITES | {"false_alarm_rate": 0.03, "privacy_epsilon": epsilon}
        runs = [run_training("nsl-kdd", seed=seed, **options) for seed in range(seed_count)]
        results.append(
            [run.metrics | {"KDDTest+": Model(run.model_file).evaluate(test)} for run in runs]
        )
    for split, key in product(("held_out", "KDDTest+"), ("attack_or_not_accuracy", "accuracy")):
        plain, private = ([run[split][key] for run in runs] for runs in results)
        detail = f"{np.mean(private):.2f} ± {np.std(private):.2f} against {np.mean(plain):.2f}%"
        lost = np.mean(plain) - np.mean(private)
        yield Measurement(f"Loss at ε = 3, {split} {key}", lost, "pt", detail, max_value=3)


STUDIES = {
    "bad-sites": measure_malicious_sites,
    "backdoor": measure_backdoor,
    "honest-sites": measure_honest_sites,
    "secure-sum": measure_secure_sum,
    "privacy": measure_privacy,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(STUDIES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print_measurements(
        chain.from_iterable(STUDIES[name](arguments.seeds) for name in arguments.names)
    )
