"""Terminal tables for the metrics of runs, evaluations, comparisons, reproductions and maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vedette.cli.display import JsonObject, format_cell, print_line, print_table
from vedette.report.footnotes import extract_footnotes
from vedette.report.ranges import format_metric
from vedette.report.terms import TRAINING_TITLES

if TYPE_CHECKING:
    from vedette.scoring.gain import SiteGain

_METRIC_HEADINGS = {
    "rows": "rows",
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "attack_or_not_accuracy": "binary accuracy",
    "detection_rate": "detection rate",
    "false_alarm_rate": "false alarm rate",
    "auc": "AUC",
    "own_copy": "personalized",
}
_CLASS_HEADINGS = {"rows": "rows", "precision": "precision", "recall": "recall", "f1": "F1"}
_FAIRNESS_HEADINGS = {
    "mean": "mean",
    "worst_tenth": "worst decile",
    "best_tenth": "best decile",
    "variance": "variance",
}
_GLOBAL_TITLE = "global model"
_TEST_TITLE = "on --test"
_RUN_TITLES = {"held_out": _GLOBAL_TITLE, "own_copies": "personalized models", "test": _TEST_TITLE}
_MAX_LISTED_SITES = 30

type MetricsByTitle = dict[str, JsonObject]


def print_evaluation(metrics: JsonObject) -> None:
    """Print the result of `Model.evaluate`."""
    _print_summary("in percent", {"all rows": metrics})
    _print_metrics_table("class", _CLASS_HEADINGS, metrics["classes"])
    if "sites" in metrics:
        _print_sites(metrics["sites"])
        _print_fairness({"this model": metrics})


def print_run_summary(
    metrics: JsonObject, output_directory: Path, site_gains: Mapping[str, SiteGain] | None = None
) -> None:
    """Print a run's held-out and test metrics, each site's gain, and the path of its model."""
    by_title = {title: metrics[key] for key, title in _RUN_TITLES.items() if key in metrics}
    if metrics["held_out"].get("detection_rate", 0) is None:
        _print_false_alarm_rates(by_title)
    else:
        _print_summary("held-out rows, in percent", by_title)
        if len(sites := metrics["held_out"]["sites"]) > 1:
            _print_sites(sites, metrics.get("own_copies", {}).get("sites"))
            _print_fairness({title: row for title, row in by_title.items() if "fairness" in row})
    total_gain = metrics.get("gain", {})
    local_gains = {name: gain.to_metrics() for name, gain in (site_gains or {}).items()}
    _print_gains(local_gains or total_gain.get("sites", {}), total_gain)
    print_line(f"Wrote {output_directory / 'model.vedette'} ({metrics['model_bytes']:,} bytes).")


def print_comparison(comparison: JsonObject, metric_name: str) -> None:
    """Print one table for each model, with `metric_name` by site and by training mode."""
    all_arms = comparison["arms"]
    for model_name in dict.fromkeys(arm["model"] for arm in all_arms):
        arms_by_title = {
            _format_arm_title(arm): arm for arm in all_arms if arm["model"] == model_name
        }
        arms = arms_by_title.values()
        sites = dict.fromkeys(site for arm in reversed(arms) for site in arm["sites"])
        print_line(
            f"{model_name}: {_METRIC_HEADINGS[metric_name]} (%), mean ± standard deviation over "
            f"{comparison['seeds']} seeds"
        )
        rows = [
            [site, *(arm["sites"].get(site, {}).get(metric_name) for arm in arms)] for site in sites
        ]
        rows.append(["all rows", *(arm.get(metric_name) for arm in arms)])
        if "test" in all_arms[0]:
            rows.append([_TEST_TITLE, *(arm["test"].get(metric_name) for arm in arms)])
        print_table(["site", *arms_by_title], rows)
        _print_fairness(arms_by_title)
        local_arm = arms_by_title.get(TRAINING_TITLES["alone"])
        if local_arm and (missing_count := len(sites) - len(local_arm["sites"])):
            print_line(
                f"The local-only totals exclude {missing_count:,} of the sites, so compare "
                "individual sites."
            )


def print_reproduction(rows: Sequence[JsonObject]) -> None:
    """Print measured and published values side by side, with long notes as footnotes."""
    notes, footnotes = extract_footnotes(row["note"] for row in rows)
    keys = ["name", "metric", "ours", "paper"]
    note_cells = (f"{text} [{number}]".strip() if number else text for text, number in notes)
    table_rows = ([*map(row.get, keys), note] for row, note in zip(rows, note_cells, strict=True))
    print_table([*keys, "note"], table_rows, text_column_count=2)
    for number, footnote in enumerate(footnotes, 1):
        print_line(f"[{number}] {footnote}")


def print_map_areas(summary: JsonObject) -> None:
    """Print the area of each class and, given an earlier map, of each change."""
    headings = {
        "class": "class",
        "code": "value",
        "pixels": "pixels",
        "km2": "km²",
        "percent": "percent",
    }
    print_table([*headings.values()], ([*map(area.get, headings)] for area in summary["classes"]))
    if since := summary["since"]:
        areas = [(f"{change['from']} to {change['to']}", change) for change in since["changes"]]
        areas += [("unchanged", since["unchanged"]), ("not compared", since["not_compared"])]
        rows = ([title, area["pixels"], area["km2"]] for title, area in areas)
        print_table(["change", "pixels", "km²"], rows)


def _print_metrics_table(
    first_heading: str, headings: dict[str, str], by_title: MetricsByTitle
) -> None:
    rows = (
        [title, *(format_metric(metrics, key, format_cell) for key in headings)]
        for title, metrics in by_title.items()
    )
    print_table([first_heading, *headings.values()], rows)


def _print_summary(first_heading: str, by_title: MetricsByTitle) -> None:
    headings = {
        key: heading
        for key, heading in _METRIC_HEADINGS.items()
        if any(key in metrics for metrics in by_title.values())
    }
    _print_metrics_table(first_heading, headings, by_title)


def _print_fairness(by_title: MetricsByTitle) -> None:
    fairness = {title: metrics["fairness"] or {} for title, metrics in by_title.items()}
    _print_metrics_table("accuracy across sites", _FAIRNESS_HEADINGS, fairness)


def _print_sites(sites: MetricsByTitle, personalized: MetricsByTitle | None = None) -> None:
    first_heading = "site"
    if len(sites) > _MAX_LISTED_SITES:
        first_heading = f"the least accurate of {len(sites):,} sites"
        tested_names = [name for name in sites if sites[name]["rows"]]
        tested_names.sort(key=lambda name: sites[name]["accuracy"])
        sites = {name: sites[name] for name in tested_names[:_MAX_LISTED_SITES]}
    extra_columns = {
        name: {"own_copy": format_metric(metrics, "accuracy", format_cell)}
        for name, metrics in (personalized or {}).items()
    }
    _print_summary(
        first_heading, {name: sites[name] | extra_columns.get(name, {}) for name in sites}
    )


def _print_gains(sites: MetricsByTitle, total: JsonObject) -> None:
    """Print the sites with the lowest gain, and then the `total` over all sites if it is known."""
    ranked = sorted(sites.items(), key=lambda item: item[1]["points"])[:_MAX_LISTED_SITES]
    if total and len(sites) != 1:
        ranked.append(("all sites", total))
    if not ranked:
        return
    print_line("Gain from federation, in accuracy of the most probable class on held-out rows:")
    first_heading = "site"
    if len(sites) > _MAX_LISTED_SITES:
        first_heading = f"the lowest of {len(sites):,} sites"
    keys = "outcome", "local_model", "local_accuracy", "federated_accuracy", "points"
    rows = (
        [name, *map(gain.get, keys), "{:+.2f} to {:+.2f}".format(*gain["interval"])]
        for name, gain in ranked
    )
    headings = "effect", "best local model", "local-only", "federated", "gain", "95% interval"
    print_table([first_heading, *headings], rows, text_column_count=3)


def _print_false_alarm_rates(by_title: MetricsByTitle) -> None:
    """Print a run without held-out attacks, where accuracy would reward never alerting."""
    models = {title: metrics for title, metrics in by_title.items() if title != _TEST_TITLE}
    sites = models[_GLOBAL_TITLE]["sites"]
    listed_sites = sites if 1 < len(sites) <= _MAX_LISTED_SITES else ()
    row_metrics = [
        (site, [model["sites"][site] for model in models.values()]) for site in listed_sites
    ]
    row_metrics.append(("all", list(models.values())))
    rows = (
        [
            title,
            columns[0]["rows"],
            *(format_metric(item, "false_alarm_rate", format_cell) for item in columns),
        ]
        for title, columns in row_metrics
    )
    print_table(["site", "held-out rows", *(f"% flagged by {title}" for title in models)], rows)
    if test_metrics := by_title.get(_TEST_TITLE):
        _print_summary("in percent", {_TEST_TITLE: test_metrics})
    else:
        print_line(
            "No held-out row is labeled as abnormal, so the detection rate was not measured."
        )


def _format_arm_title(arm: JsonObject) -> str:
    title = TRAINING_TITLES[arm["training"]]
    return f"{title} ({arm['strategy']})" if arm["strategy"] else title
