"""The notes that training shows to the user about the data and the result."""

from collections.abc import Iterator

import numpy as np

from vedette.features import audit
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.federation.coordinator import Federation
from vedette.federation.protections.registry import has_secure_sums
from vedette.federation.splits import Split
from vedette.io.normalization import is_numeric_text
from vedette.io.tables.columns import MAX_CATEGORICAL_DISTINCT_COUNT
from vedette.progress import format_fractions, format_names
from vedette.scoring.calibration import describe_uncertainty
from vedette.scoring.metrics import Metrics
from vedette.training.domain import DomainTraining
from vedette.training.pipeline import TrainingResult
from vedette.training.preparation import Preparation

_MIN_CLASS_ROW_COUNT = 10


def describe_preparation(preparation: Preparation, domain: DomainTraining) -> Iterator[str]:
    model_file = preparation.spec.model_file
    labels, site_count = model_file.labels, len(preparation.site_epochs)
    row_count = preparation.row_count
    class_count = len(labels.classes)
    if class_count > max(MAX_CATEGORICAL_DISTINCT_COUNT, row_count / _MIN_CLASS_ROW_COUNT) and all(
        map(is_numeric_text, labels.classes)
    ):
        yield (
            f"The label {labels.label_column!r} looks like a measurement: {class_count:,} distinct "
            f"numbers in {row_count:,} rows. Each is treated as a class, since Vedette does no "
            "regression. Bin the values, or specify another column with --label."
        )
    yield from _describe_possible_normal_aliases(preparation)
    omitted_count = preparation.get_sampling_count("omitted_unlabeled_rows")
    if unlabeled_count := preparation.unlabeled_row_count + omitted_count:
        yield domain.describe_unlabeled_rows(unlabeled_count)
    if preparation.input_row_count > row_count:
        yield (
            f"Sampled {row_count:,} of the {preparation.input_row_count:,} rows, with a larger "
            "fraction of any rare class. The findings below, such as an empty column, describe "
            "the sample. --max-rows sets its size."
        )
    yield from audit.describe_column_findings(
        preparation.excluded_columns, preparation.leaking_columns
    )
    if preparation.audit:
        yield from audit.describe_row_findings(
            preparation.audit, preparation.sampled_row_count, site_count
        )


def describe_withheld_classes(federation: Federation, preparation: Preparation) -> Iterator[str]:
    classes = np.array(preparation.spec.model_file.labels.classes)
    withheld = classes[preparation.count_rows_by_class(Split.TRAIN) == 0].tolist()
    is_affected = preparation.needs_parameters and has_secure_sums(federation.settings)
    if withheld and is_affected and not federation.is_simulated:
        yield (
            f"Sums would disclose the few training rows of {format_names(withheld)}, so the sites "
            "withhold them. Trees and logistic regression do not learn such a class. Label more "
            "rows, or merge it with another."
        )


def describe_training_result(result: TrainingResult, preparation: Preparation) -> Iterator[str]:
    if estimate := result.metrics.get("calibration"):
        rate = result.model_file.extra_sections["calibration"].metadata["false_alarm_rate"]
        if note := describe_uncertainty(estimate, rate):
            yield note
    if not result.metrics["held_out"]["confusion"]:
        yield (
            "Without a secure sum of three sites, each site rounds its summaries' counts to "
            "multiples of 5, and leaves a split's classes of under 5 rows out of the trees and of "
            "the held-out metrics. The accuracy and the false alarms on validation rows can be off "
            "by 2 rows for each site. The counts of unlabeled, excluded and duplicate rows omit "
            "small cells. Held-out rows have no confusion matrix, F1 or AUC, and no rate that "
            "would disclose a small cell: to measure those, use --test."
        )
    held_out_sites = result.metrics["held_out"]["sites"].values()
    if coarse_count := sum("accuracy_range" in site for site in held_out_sites):
        yield (
            "Each site reports its errors only to within 5 rows. Its accuracy is the value in that "
            "range that is nearest to that of all sites, so the variance is a lower bound."
        )
    if blend := result.metrics.get("blend"):
        yield _describe_blend(blend)
    metadata = result.model_file.parameters.metadata
    if search := metadata.get("search"):
        best_parameters = ", ".join(f"{name} = {value}" for name, value in search["chosen"].items())
        yield f"{search['folds']}-fold cross-validation chose {best_parameters}."
    if metadata["architecture"] == "linear":
        yield f"The L2 regularization strength is {metadata['regularization']:g}."
    if row_count := metadata.get("rows_held"):
        yield f"This model file holds {row_count:,} training rows. Protect it like the data."
    validation_counts = preparation.count_rows_by_class(Split.VALIDATION)
    if result.training_state and np.count_nonzero(validation_counts) > 1:
        members = result.metrics.get("blend", {}).get("members", {}).values()
        best_rounds = [
            result.training_state.history[result.training_state.best_round],
            *(member["rounds"][member["kept_round"]] for member in members),
        ]
        margin = MIN_ROWS_TO_DISCLOSE // 2 * coarse_count
        majority_accuracy = 100 * (validation_counts.max() + margin) / validation_counts.sum()
        if max(metrics.get("accuracy", 100) for metrics in best_rounds) <= majority_accuracy:
            yield (
                "On validation rows the classifier is no better than always predicting the most "
                "frequent class. Check the label and the features, and train for more rounds."
            )


def _describe_blend(blend: Metrics) -> str:
    sentences = [f"The model is {min(blend['weights'])}."]
    if len(blend["weights"]) > 1:
        sentences = [f"Validation rows selected the weights {format_fractions(blend['weights'])}."]
    sentences += [f"Skipped {name}: {reason}." for name, reason in blend["skipped"].items()]
    return " ".join(sentences)


def _describe_possible_normal_aliases(preparation: Preparation) -> Iterator[str]:
    labels = preparation.spec.model_file.labels
    class_counts_by_site = {
        name: split_counts.sum(axis=0) for name, split_counts in preparation.site_row_counts.items()
    }
    total = np.sum(list(class_counts_by_site.values()), axis=0)
    for name, class_counts in class_counts_by_site.items() if labels.has_normal_class else ():
        majority_class = class_counts.argmax()
        is_exclusive = class_counts[majority_class] == total[majority_class] >= _MIN_CLASS_ROW_COUNT
        if not class_counts[0] and is_exclusive and np.count_nonzero(class_counts) > 1:
            yield (
                f"Site {name!r} has few or no {labels.classes[0]!r} rows, and only it has "
                f"{labels.classes[majority_class]!r}, which is learned as abnormal. If that is "
                "its name for normal, rename it."
            )
