"""Has each site compare its federated model with the best one that it can train alone."""

import numpy as np

from vedette.federation.coordinator import Federation
from vedette.federation.examples import Examples
from vedette.federation.protections.summaries.suppression import WITHHELD_RULE
from vedette.federation.queries.preparation import SET_SPEC
from vedette.federation.query import Breakdown, Query, Withheld, execute_per_site
from vedette.federation.randomness import create_rng
from vedette.federation.reply_validation import expect_arrays, limit_counts
from vedette.federation.request_validation import expect_model
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.federation.transport import ALL_SITES
from vedette.models.local_baseline import LOCAL_MODEL_NAMES, fit_local_baseline
from vedette.scoring.domain import open_detector
from vedette.scoring.gain import SiteGain
from vedette.scoring.metrics import Metrics
from vedette.section import Array, Section
from vedette.storage.model_file import ModelFile

_COUNT_SHAPE = len(LOCAL_MODEL_NAMES), 2, 2
"""[local model, it is correct, the federated model is correct]. One array, so it can be masked."""
_BATCH_ROW_COUNT = 8192


def measure_site_gains(federation: Federation, model_file: ModelFile) -> Metrics:
    """Return the `gain` entry of `metrics.json`, or nothing if no site may or can report one."""
    replies = federation.broadcast(MEASURE_GAIN, **model_file.to_sections())
    if federation.protections.withholds_summaries and ALL_SITES not in replies:
        return {}
    counts = {name: reply.arrays["outcomes"] for name, reply in replies.items()}
    sites = {
        name: _read_site_gain(site_counts).to_metrics()
        for name, site_counts in counts.items()
        if name != ALL_SITES and site_counts.any()
    }
    total = sum(counts.values(), np.zeros(_COUNT_SHAPE, np.int64)).sum(axis=0)
    if not total.any():
        return {}
    return {"gain": SiteGain.from_counts(None, total).to_metrics() | {"sites": sites}}


def _read_site_gain(counts: Array) -> SiteGain:
    model_index = counts.sum(axis=(1, 2)).argmax()
    return SiteGain.from_counts(LOCAL_MODEL_NAMES[model_index], counts.sum(axis=0))


def _measure_gain(site: Site, **model: Section) -> Section:
    """Set `site.gain`, unless the site lacks training rows or test rows."""
    counts = np.zeros(_COUNT_SHAPE, np.int64)
    test_indices = site.get_row_indices(Split.TEST)
    if not (len(test_indices) and site.has_training_rows):
        return Section({}, {"outcomes": counts})
    training, validation = (
        Examples(site.records, site.row_classes, site.get_row_indices(split), window_size=1)
        for split in (Split.TRAIN, Split.VALIDATION)
    )
    rng = create_rng(site.settings.seed, site.name, "local baseline")
    baseline = fit_local_baseline(site.schema, training, validation, rng)
    batches = np.split(test_indices, range(_BATCH_ROW_COUNT, len(test_indices), _BATCH_ROW_COUNT))
    local_classes = np.concatenate(
        [baseline.predict_classes(site.records.take_rows(batch)) for batch in batches]
    )
    personalized = site.personalized_model
    detector = open_detector(personalized) if personalized else site.resources.open_detector(model)
    logits, _ = site.compute_outputs(detector, test_indices)
    labels = site.row_classes[test_indices]
    outcomes = 2 * (local_classes == labels) + (logits.argmax(axis=1) == labels)
    counts[LOCAL_MODEL_NAMES.index(baseline.name)].flat = np.bincount(outcomes, minlength=4)
    site.gain = _read_site_gain(counts)
    return Section({}, {"outcomes": counts})


MEASURE_GAIN = Query(
    name="measure_gain",
    description=(
        "How many test rows the federated and the best local-only model classify correctly (zeros "
        "from two sites)"
    ),
    execute=execute_per_site(_measure_gain),
    validate_request=expect_model(),
    validate_reply=expect_arrays(limit_counts(Split.TEST), {"outcomes": _COUNT_SHAPE}),
    aggregation=Breakdown(),
    privacy=Withheld(),
    requires=(SET_SPEC,),
    replay_on_reconnect=True,
    allows_no_reply=True,
    # Nearly every site has a small cell, and without it the gain would be wrong.
    summary=WITHHELD_RULE,
)
