"""The headline, findings and warnings of a report. They state only what the run measured."""

from collections.abc import Iterator
from typing import NamedTuple

from markupsafe import Markup

from vedette.progress import format_count
from vedette.report.page import MISSING_VALUE_TEXT, format_percent, format_user_text
from vedette.report.terms import get_positive_noun
from vedette.scoring.intervals import compute_wilson_interval
from vedette.scoring.metrics import Metrics
from vedette.scoring.site_accuracy import get_accuracy_range

_UNCONVERGED_LOSS_RATIO = 0.9
"""Warn if the last validation loss is below this fraction of the best earlier one."""

_MAX_LISTED_FLAGGED_SITES = 5


class ReportFinding(NamedTuple):
    """A summary card at the top of a report."""

    title: str
    value: str
    text: str
    is_warning: bool = False


def has_only_normal_rows(metrics: Metrics) -> bool:
    """Return True if no attack was tested. Accuracy then only restates the false alarm rate."""
    return "detection_rate" in metrics and metrics["detection_rate"] is None


def get_normal_row_count(metrics: Metrics) -> int:
    """Return the row count of a detector's normal class, which is always its first."""
    return int(next(iter(metrics["classes"].values()))["rows"])


def format_training_headline(metrics: Metrics, row_noun: str) -> str:
    if not metrics["rows"]:
        return "The model is trained, but no rows were held out to test it."
    detection_rate = metrics.get("detection_rate")
    false_alarm_rate = metrics.get("false_alarm_rate")
    if detection_rate is None and false_alarm_rate is None:
        return f"Classifies {format_percent(metrics['accuracy'])} of {row_noun}s correctly."
    attacks = f"{format_percent(detection_rate)} of {get_positive_noun(row_noun)}s"
    normal_rows = f"{format_percent(false_alarm_rate)} of normal {row_noun}s"
    if detection_rate is None:
        return f"Alerts on {normal_rows}. The detection rate was not measured."
    if false_alarm_rate is None:
        return f"Detects {attacks}. The false alarm rate was not measured."
    return f"Detects {attacks}, and alerts on {normal_rows}."


def iter_model_findings(
    metrics: Metrics, row_noun: str, target_false_alarm_rate: float, has_privacy_noise: bool
) -> Iterator[ReportFinding]:
    """Yield a detector's two error rates, or a classifier's accuracy and lowest recall."""
    if "false_alarm_rate" in metrics:
        yield _describe_detection_rate(metrics, get_positive_noun(row_noun))
        yield _describe_false_alarm_rate(
            metrics, row_noun, 100 * target_false_alarm_rate, has_privacy_noise
        )
    elif metrics["rows"]:
        yield _describe_accuracy(metrics, row_noun)
        if _has_every_class(metrics):
            yield _describe_lowest_recall(metrics, row_noun)


def iter_leakage_warnings(metrics: Metrics) -> Iterator[str]:
    audit = metrics.get("audit") or {}
    causes: list[str] = []
    if leaking_columns := metrics["deciding_columns"]:
        column_name = max(leaking_columns, key=leaking_columns.get)
        causes.append(format_user_text(column_name) + " alone nearly determines the label")
    if audit.get("duplicates_across_split") or audit.get("test_rows_in_training"):
        causes.append("some test rows duplicate a training row")
    if causes:
        yield Markup(
            'These metrics may be overestimates: {}. See the <a href="#audit">leakage audit</a>.'
        ).format(Markup(", and ").join(causes))


def iter_convergence_warnings(metrics: Metrics) -> Iterator[str]:
    rounds = metrics.get("rounds", [])
    # A round that has a regularization strength runs to convergence.
    losses = [
        entry["validation_loss"]
        for entry in rounds
        if "validation_loss" in entry and "regularization" not in entry
    ]
    if len(losses) > 1 and losses[-1] < _UNCONVERGED_LOSS_RATIO * min(losses[:-1]):
        yield Markup(
            "Training has not converged: the validation loss was still decreasing quickly in the "
            "last round. More <code>--rounds</code> may give a better model."
        )


def iter_training_warnings(metrics: Metrics, stored_row_count: int) -> Iterator[str]:
    """Yield all warnings. `stored_row_count` is the number of training rows in the model file."""
    yield from iter_leakage_warnings(metrics)
    yield from iter_convergence_warnings(metrics)
    if privacy := metrics.get("privacy"):
        yield (
            f"Trained with differential privacy, ε = {privacy['epsilon']:.3g}. Every count from "
            "the sites includes noise, so held-out metrics are approximate, especially for rare "
            "classes."
        )
    if stored_row_count:
        stored_rows = format_count(stored_row_count, "training row")
        yield f"The model file contains {stored_rows}. Protect it like the data itself."
    flagged_sites = metrics.get("standing_out") or {}
    for name, reason in list(flagged_sites.items())[:_MAX_LISTED_FLAGGED_SITES]:
        yield Markup("Site {} was flagged: {}.").format(format_user_text(name), reason)
    if len(flagged_sites) > _MAX_LISTED_FLAGGED_SITES:
        yield f"In total, {len(flagged_sites):,} sites were flagged."


def _has_every_class(metrics: Metrics) -> bool:
    """Two networked sites withhold their small classes."""
    return bool(sum(entry["rows"] for entry in metrics["classes"].values()) == metrics["rows"])


def _describe_accuracy(metrics: Metrics, row_noun: str) -> ReportFinding:
    accuracy = metrics["accuracy"]
    row_count = metrics["rows"]
    min_accuracy, max_accuracy = get_accuracy_range(metrics)
    low, _ = compute_wilson_interval(min_accuracy, row_count)
    _, high = compute_wilson_interval(max_accuracy, row_count)
    text = (
        f"On {format_count(row_count, row_noun)}, with a confidence interval of "
        f"{format_percent(low)} to {format_percent(high)}."
    )
    if not _has_every_class(metrics):
        text += " A site withholds the metrics of a class with 1 to 4 errors or correct rows."
        return ReportFinding("Accuracy", format_percent(accuracy), text)
    baseline = 100 * max(entry["rows"] for entry in metrics["classes"].values()) / row_count
    text += f" The majority-class baseline is {format_percent(baseline)}."
    return ReportFinding("Accuracy", format_percent(accuracy), text, accuracy <= baseline)


def _describe_lowest_recall(metrics: Metrics, row_noun: str) -> ReportFinding:
    classes = {name: entry for name, entry in metrics["classes"].items() if entry["rows"]}
    name = min(classes, key=lambda name: classes[name]["recall"])
    recall = classes[name]["recall"]
    if recall == 100:
        text = Markup("Every class has perfect recall.")
    else:
        support = format_count(classes[name]["rows"], row_noun)
        text = Markup("For class {}, on {}.").format(format_user_text(name), support)
    return ReportFinding("Lowest recall", format_percent(recall), text)


def _describe_detection_rate(metrics: Metrics, positive_noun: str) -> ReportFinding:
    title = "Detection rate"
    if (rate := metrics["detection_rate"]) is None:
        text = Markup("No labeled {} was tested. Run <code>vedette evaluate</code> on some.")
        return ReportFinding(title, "Not measured", text.format(positive_noun))
    if not metrics["confusion"]:
        return ReportFinding(title, format_percent(rate), "Over all classes together.", rate < 50)
    # The first row and column of the confusion matrix are the normal class.
    _, *attack_rows = metrics["confusion"].items()
    counts = {name: list(row.values()) for name, row in attack_rows if any(row.values())}
    totals = {name: sum(row) for name, row in counts.items()}
    detected = {name: sum(row[1:]) for name, row in counts.items()}
    attacks = format_count(sum(totals.values()), positive_noun)
    text = Markup("{:,} of {}.").format(sum(detected.values()), attacks)
    worst_class = min(totals, key=lambda name: detected[name] / totals[name])
    detected_count = detected[worst_class]
    total_count = totals[worst_class]
    if len(totals) > 1 and detected_count < total_count:
        text += Markup(" The rate is lowest for {}, with {:,} of {:,}.").format(
            format_user_text(worst_class), detected_count, total_count
        )
    is_warning = detected_count < total_count / 2
    return ReportFinding(title, format_percent(rate), text, is_warning)


def _describe_false_alarm_rate(
    metrics: Metrics, row_noun: str, target_percent: float, has_privacy_noise: bool
) -> ReportFinding:
    title = "False alarm rate"
    rate = metrics["false_alarm_rate"]
    if rate is None:
        return ReportFinding(title, MISSING_VALUE_TEXT, f"No normal {row_noun} was tested.")
    row_count = get_normal_row_count(metrics)
    text = (
        f"{round(rate * row_count / 100):,} of {format_count(row_count, f'normal {row_noun}')}, "
        f"against a target of {target_percent:g}%. "
    )
    if has_privacy_noise:
        text += "These counts include differential privacy noise."
        return ReportFinding(title, format_percent(rate), text)
    low, high = compute_wilson_interval(rate, row_count)
    text += f"The upper confidence bound is {format_percent(high)}."
    return ReportFinding(title, format_percent(rate), text, low > target_percent)
