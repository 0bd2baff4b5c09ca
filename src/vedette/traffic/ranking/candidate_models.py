"""The classifiers and baselines that a site derives from a run's model, to compare with it."""

from dataclasses import replace

import numpy as np

from vedette.features.encoders import IdentityEncoder
from vedette.features.labels import NORMAL_CLASS_NAMES, LabelSchema
from vedette.features.statistics import count_grid_bins
from vedette.federation.examples import Examples
from vedette.federation.randomness import create_rng
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.models.boosted_trees.runtime import ARCHITECTURE_NAME, BoostedTreeEngine
from vedette.models.local_baseline import fit_local_forest
from vedette.scoring.calibration import Calibration
from vedette.scoring.fusion import FisherFusion, compute_signals, fit_tail
from vedette.section import Array, Arrays, Section
from vedette.storage.lineage import LINEAGE_SECTION, ORIGIN_SECTION
from vedette.storage.model_file import ModelFile
from vedette.traffic.detectors.baseline import EVIDENCE_TAIL
from vedette.traffic.history import LABEL_COLUMN, NORMAL_LABEL
from vedette.traffic.ranking.indicators import INDICATORS_SECTION
from vedette.traffic.ranking.votes import VOTES_SECTION
from vedette.traffic.scorer import TrafficConfig
from vedette.traffic.triage.rules import MODEL_RULES_SECTION

BASELINE_LABELS = LabelSchema(
    LABEL_COLUMN,
    (NORMAL_LABEL, "anomaly"),
    True,
    dict.fromkeys(NORMAL_CLASS_NAMES, NORMAL_LABEL),
    is_binary=True,
)
"""Those of a model without a classifier."""

_RUN_SECTIONS = (
    LINEAGE_SECTION,
    ORIGIN_SECTION,
    VOTES_SECTION,
    INDICATORS_SECTION,
    MODEL_RULES_SECTION,
)
"""They describe a run or a file, and not its classifier or baseline."""
_UNREACHABLE_WEIGHT = 1e30
_NO_EVIDENCE_LOG_ODDS = -1.0
"""The log odds of attack below which the classifier adds no evidence."""
_MAX_CLASS_ROW_COUNT = 50_000


def create_baseline_fusion(log_odds_counts: Array | None) -> FisherFusion:
    """Add the classifier's evidence, if there is a classifier, to the baseline's."""
    if log_odds_counts is None:
        return FisherFusion(EVIDENCE_TAIL * [[1], [0]], EVIDENCE_TAIL, 1.0)
    # Some normal flows always rank highest. That alone must not classify them as a known attack.
    tail = fit_tail(log_odds_counts)
    ramp = [[_NO_EVIDENCE_LOG_ODDS, 0], [0, np.interp(0, *tail)]]
    return FisherFusion(
        np.hstack([ramp, tail[:, tail[0] > 0]], dtype=np.float32), EVIDENCE_TAIL, 1.0
    )


def remove_classifier(model_file: ModelFile) -> ModelFile:
    """Return the model with only its baseline. The caller must recalibrate it."""
    unlabeled = replace(model_file, labels=BASELINE_LABELS)
    return _replace_classifier(unlabeled, Section({"architecture": "none"}), None)


def train_local_classifier(site: Site, model_file: ModelFile) -> ModelFile | None:
    """Return the model with trees of the site's own labels. The caller must recalibrate it.

    Return None unless the site has training rows of an attack, and normal validation rows.
    """
    rng = create_rng(site.settings.seed, site.name, "local classifier")
    training, validation = (
        _sample_examples(site, split, rng) for split in (Split.TRAIN, Split.VALIDATION)
    )
    if not training.labels.any() or validation.labels.all():
        return None
    class_count = len(site.labels.classes)
    forest = fit_local_forest(site.schema, training, validation, class_count, rng)
    arrays: Arrays = {
        "bias": np.zeros(class_count, np.float32),
        "leaf_counts": np.zeros((2, 0), np.uint8),
    }
    parameters = Section({"architecture": ARCHITECTURE_NAME}, forest.to_arrays() | arrays)
    normal_records = validation.inputs.take_rows(np.flatnonzero(validation.labels == 0))
    signals = compute_signals(*BoostedTreeEngine(parameters).run_inference(normal_records))
    log_odds_counts, _ = count_grid_bins(np.column_stack(signals))
    unencoded = replace(model_file, encoder=IdentityEncoder())
    return _replace_classifier(unencoded, parameters, log_odds_counts)


def disable_model_findings(model_file: ModelFile) -> ModelFile:
    """Return a model with which only the built-in detectors and indicators open incidents."""
    config = TrafficConfig.from_model_file(model_file)
    return replace(config, incident_threshold=_UNREACHABLE_WEIGHT).store_in(model_file)


def copy_run_sections(source: ModelFile, target: ModelFile) -> ModelFile:
    """Return the classifier and baseline of `target` as a model of the run of `source`."""
    sections = {name: item for name, item in source.extra_sections.items() if name in _RUN_SECTIONS}
    return target.without_sections(*_RUN_SECTIONS).with_sections(**sections)


def _replace_classifier(
    model_file: ModelFile, parameters: Section, log_odds_counts: Array | None
) -> ModelFile:
    calibration = Calibration.from_section(model_file.extra_sections["calibration"])
    calibration = replace(calibration, fusion=create_baseline_fusion(log_odds_counts))
    stripped = model_file.without_sections("probabilities", "sampling")
    return replace(stripped, parameters=parameters).with_sections(
        calibration=calibration.to_section()
    )


def _sample_examples(site: Site, split: Split, rng: np.random.Generator) -> Examples:
    """Limit each class separately, since a uniform sample of flows would omit a rare attack."""
    shuffled = rng.permutation(site.get_row_indices(split))
    classes = site.row_classes[shuffled]
    row_indices = np.concatenate(
        [
            shuffled[classes == index][:_MAX_CLASS_ROW_COUNT]
            for index in range(len(site.labels.classes))
        ]
    )
    records, labels = site.records.take_rows(row_indices), site.row_classes[row_indices]
    return Examples(records, labels, np.arange(len(labels)), window_size=1)
