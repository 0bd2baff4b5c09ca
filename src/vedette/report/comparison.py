"""The report of `vedette compare`, with each site's gain from federation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup

from vedette.config.settings import Settings
from vedette.progress import format_count
from vedette.report import charts, findings
from vedette.report.charts import Chart, ChartSeries
from vedette.report.confusion import ConfusionTable
from vedette.report.findings import ReportFinding
from vedette.report.page import format_percent, format_signed, format_user_text, render_page
from vedette.report.terms import TRAINING_TITLES
from vedette.scoring.gain import GainOutcome
from vedette.scoring.metrics import Metrics


class MeanGain(NamedTuple):
    """A site's gain, averaged over the seeds."""

    site_name: str
    outcome: GainOutcome
    points: float | None
    """Percentage points of accuracy over the local-only baseline, if there is one."""


class PrimaryArms(NamedTuple):
    """The arms of the first model and strategy listed, which are never selected by test results."""

    primary: Metrics
    """The global model, or the pooled model if there is none."""

    local_only: Metrics | None
    federated: Metrics | None
    """The model that a site uses after joining: its personalized model if it has one."""

    pooled: Metrics | None

    @classmethod
    def from_comparison(cls, comparison: Metrics) -> PrimaryArms:
        arms = comparison["arms"]
        global_arm = next((arm for arm in arms if arm["training"] == "federated"), None)
        primary = global_arm or next(arm for arm in arms if arm["training"] == "pooled")
        by_training = {
            arm["training"]: arm
            for arm in arms
            if arm["model"] == primary["model"] and arm["strategy"] in (None, primary["strategy"])
        }
        federated = by_training.get("own copy", global_arm)
        return cls(primary, by_training.get("alone"), federated, by_training.get("pooled"))


def render_comparison_report(comparison: Metrics, settings: Settings) -> bytes:
    has_several_models = len({arm["model"] for arm in comparison["arms"]}) > 1
    arms = {_format_arm_title(arm, has_several_models): arm for arm in comparison["arms"]}
    primary, local_arm, federated_arm, pooled_arm = PrimaryArms.from_comparison(comparison)
    gains = compute_site_gains(local_arm, federated_arm)
    first_seeds = {title: arm["first_seed"] for title, arm in arms.items() if "first_seed" in arm}
    accuracies = {
        title: [site["accuracy"]["mean"] for site in arm["sites"].values() if site["accuracy"]]
        for title, arm in arms.items()
    }
    first_seed = primary["first_seed"]
    return render_page(
        "comparison.html",
        comparison=comparison,
        settings=settings,
        arms=arms,
        primary=primary,
        primary_title=_format_arm_title(primary, has_several_models),
        is_personalized=federated_arm is not primary,
        headline=format_comparison_headline(comparison),
        findings=list(_iter_findings(local_arm, federated_arm, pooled_arm)),
        warnings=[
            *findings.iter_leakage_warnings(comparison),
            *findings.iter_convergence_warnings(first_seed),
        ],
        gains={gain.site_name: gain for gain in gains},
        GainOutcome=GainOutcome,
        test_results={title: arm.get("test") for title, arm in arms.items()},
        site_charts=[
            *_iter_gain_charts(gains, local_arm),
            charts.create_site_ranking_chart(accuracies),
        ],
        first_seeds=first_seeds,
        confusion_table=ConfusionTable.from_metrics(first_seed),
        learning_charts=list(charts.iter_learning_curves(first_seeds)),
        roc_pr_charts=charts.create_roc_pr_charts(first_seeds, first_seed.get("class_curves")),
    )


def format_comparison_headline(comparison: Metrics) -> str:
    """Summarize the effect of federation on the sites' own test rows, and on the --test data."""
    arms = PrimaryArms.from_comparison(comparison)
    headline = _summarize_gains(compute_site_gains(arms.local_only, arms.federated))
    local_accuracy = _get_mean(arms.local_only, "test", "accuracy")
    federated_accuracy = _get_mean(arms.federated, "test", "accuracy")
    if local_accuracy is None or federated_accuracy is None:
        return headline
    return (
        f"{headline} On the test data, accuracy changes from {format_percent(local_accuracy)} to "
        f"{format_percent(federated_accuracy)}."
    )


def compute_site_gains(local_arm: Metrics | None, federated_arm: Metrics | None) -> list[MeanGain]:
    """Return each site's gain, lowest first. It is significant beyond two standard errors."""
    local_sites = local_arm["sites"] if local_arm else {}
    federated_sites = federated_arm["sites"] if federated_arm else {}
    gains = [
        _compute_site_gain(name, local_sites.get(name), site)
        for name, site in federated_sites.items()
        if site["accuracy"]
    ]
    return sorted(gains, key=lambda gain: (gain.points is None, gain.points))


def _compute_site_gain(name: str, local: Metrics | None, federated: Metrics) -> MeanGain:
    """Classify a site's gain from federation, as significant beyond two standard errors."""
    if not local or not (gain := federated.get("gain")):
        return MeanGain(name, GainOutcome.NO_BASELINE, None)
    # A few seeds may agree by chance, so the sampling variance is a lower bound.
    sampling_variance = _estimate_variance(local) + _estimate_variance(federated)
    variance = max((gain["spread"] or 0) ** 2, sampling_variance)
    points = gain["mean"]
    if abs(points) <= 2 * (variance / gain["seeds"]) ** 0.5:
        return MeanGain(name, GainOutcome.NOT_SIGNIFICANT, points)
    return MeanGain(name, GainOutcome.GAIN if points > 0 else GainOutcome.LOSS, points)


def _estimate_variance(site: Metrics) -> float:
    """Return the binomial variance of a site's accuracy, with Laplace smoothing for 0% and 100%."""
    row_count = site["rows"]["mean"]
    accuracy = (site["accuracy"]["mean"] * row_count + 100) / (row_count + 2)
    return float(accuracy * (100 - accuracy) / row_count)


def _summarize_gains(gains: Sequence[MeanGain]) -> str:
    if not gains:
        return "No federated model was trained, so the gain from federation was not measured."
    counts = Counter(gain.outcome for gain in gains)
    no_baseline_count = counts[GainOutcome.NO_BASELINE]
    if no_baseline_count == len(gains):
        return "No site could train a local-only model, but the federation could."
    if counts[GainOutcome.GAIN] or counts[GainOutcome.LOSS]:
        improved, degraded = (
            f"{counts[outcome]:,}" if counts[outcome] else "none"
            for outcome in (GainOutcome.GAIN, GainOutcome.LOSS)
        )
        summary = (
            f"On their own test rows, federation improves {improved} of "
            f"{format_count(len(gains), 'site')} and degrades {degraded}."
        )
    else:
        summary = "On the sites' own test rows, federation makes no significant difference."
    if no_baseline_count:
        summary += f" {format_count(no_baseline_count, 'site')} could not train a local-only model."
    return summary


def _iter_findings(
    local_arm: Metrics | None, federated_arm: Metrics | None, pooled_arm: Metrics | None
) -> Iterator[ReportFinding]:
    def format_baselines(*keys: str) -> str:
        means = {"Local-only": _get_mean(local_arm, *keys), "Pooled": _get_mean(pooled_arm, *keys)}
        return " ".join(
            f"{title}: {format_percent(mean)}." for title, mean in means.items() if mean is not None
        )

    if not federated_arm:
        return
    key_prefix = ("test",) if "test" in federated_arm else ()
    scope = "On the --test data." if key_prefix else "On the sites' own test rows."
    titles = {"detection_rate": "Detection rate", "false_alarm_rate": "False alarm rate"}
    if _get_mean(federated_arm, *key_prefix, "false_alarm_rate") is None:
        titles = {"accuracy": "Accuracy", "macro_f1": "Macro-F1"}
    for metric, title in titles.items():
        value = format_percent(_get_mean(federated_arm, *key_prefix, metric))
        yield ReportFinding(title, value, f"{scope} {format_baselines(*key_prefix, metric)}")

    accuracies = {
        name: accuracy
        for name, site in federated_arm["sites"].items()
        if (accuracy := _get_mean(site, "accuracy")) is not None
    }
    if accuracies:
        name = min(accuracies, key=accuracies.__getitem__)
        baselines = format_baselines("sites", name, "accuracy")
        text = Markup("Accuracy at {}. {}").format(format_user_text(name), baselines)
        yield ReportFinding("Worst site", format_percent(accuracies[name]), text)

    lowest = next(iter(compute_site_gains(local_arm, federated_arm)), None)
    if lowest and lowest.points is not None:
        text = Markup("Percentage points of accuracy at {}, over its local-only baseline.").format(
            format_user_text(lowest.site_name)
        )
        if lowest.outcome == GainOutcome.NOT_SIGNIFICANT:
            text += " The difference is not significant."
        is_warning = lowest.outcome == GainOutcome.LOSS
        yield ReportFinding("Lowest gain", format_signed(lowest.points), text, is_warning)


def _get_mean(metrics: Metrics | None, *keys: str) -> float | None:
    """Return the mean over seeds at the nested `keys`, or None if any key is missing."""
    for key in keys:
        metrics = (metrics or {}).get(key)
    return metrics["mean"] if metrics else None


def _format_arm_title(arm: Metrics, include_model: bool) -> str:
    title = TRAINING_TITLES[arm["training"]]
    if arm["strategy"]:
        title += f" ({arm['strategy']})"
    return f"{arm['model']}, {title}" if include_model else title


def _iter_gain_charts(gains: Sequence[MeanGain], local_arm: Metrics | None) -> Iterator[Chart]:
    """Yield the chart of federated against local-only accuracy, if any site has both."""
    colors = {GainOutcome.GAIN: "c3", GainOutcome.NOT_SIGNIFICANT: "soft", GainOutcome.LOSS: "c2"}
    all_series = []
    for outcome, color in colors.items():
        if local_arm and (group := [gain for gain in gains if gain.outcome == outcome]):
            local = [local_arm["sites"][gain.site_name]["accuracy"]["mean"] for gain in group]
            federated = [x + (gain.points or 0) for x, gain in zip(local, group, strict=True)]
            label = f"{outcome} ({len(group):,})"
            all_series.append(ChartSeries(local, federated, label, color, "dots"))
    if all_series:
        axis_titles = "local-only accuracy", "federated accuracy"
        caption = "A site above the line gains from federation."
        yield charts.create_parity_chart("Gain by site", all_series, *axis_titles, caption)
