"""The report of `vedette train` and `vedette serve`."""

from collections import Counter
from collections.abc import Iterator

from markupsafe import Markup

from vedette.config.settings import Settings
from vedette.progress import format_count, format_fractions
from vedette.report import charts, findings
from vedette.report.charts import Chart, ChartAxis, ChartSeries
from vedette.report.confusion import ConfusionTable
from vedette.report.findings import ReportFinding, has_only_normal_rows
from vedette.report.page import format_percent, format_signed, format_user_text, render_page
from vedette.scoring.domain import find_model_domain
from vedette.scoring.gain import GainOutcome
from vedette.scoring.intervals import compute_wilson_interval
from vedette.scoring.metrics import Metrics
from vedette.scoring.site_accuracy import get_accuracy_range
from vedette.section import Section
from vedette.storage.model_file import ModelFile

_SITE_WARNING_GAP = 5
"""Warn if a site's accuracy is significantly more than this many points below the overall one."""

_MIN_SITES_FOR_CHARTS = 8


def render_training_report(
    metrics: Metrics, settings: Settings, model_file: ModelFile, is_networked: bool
) -> bytes:
    """Render the report. The headline uses the --test data if any, or else the held-out rows."""
    row_noun = find_model_domain(model_file).row_noun
    held_out = metrics["held_out"]
    titles = {"test": "--test data", "held_out": f"held-out {row_noun}s"}
    results = {titles[key]: metrics[key] for key in titles if metrics.get(key, {}).get("rows")}
    primary_title, primary = next(iter(results.items()), ("", held_out))
    has_privacy_noise = "privacy" in metrics and primary is held_out
    model_metadata = model_file.parameters.metadata
    threshold = model_file.extra_sections.get("calibration", Section()).metadata.get("threshold")
    member_name, history = _select_history(metrics)
    return render_page(
        "training.html",
        is_networked=is_networked,
        metrics=metrics,
        settings=settings,
        row_noun=row_noun,
        uses_strategy=settings.create_model().uses_strategy,
        training_row_count=model_file.extra_sections["training"].metadata["rows"],
        member_weights=format_fractions(metrics.get("blend", {}).get("weights", {})),
        grid_search=model_metadata.get("search"),
        headline=findings.format_training_headline(primary, row_noun),
        primary_title=primary_title,
        findings=[
            *findings.iter_model_findings(
                primary, row_noun, settings.false_alarm_rate, has_privacy_noise
            ),
            *_iter_site_findings(metrics, row_noun),
        ],
        warnings=list(findings.iter_training_warnings(metrics, model_metadata.get("rows_held", 0))),
        results=results,
        confusion_tables={
            title: ConfusionTable.from_metrics(result)
            for title, result in results.items()
            if not has_only_normal_rows(result)
        },
        has_only_normal_rows=has_only_normal_rows(held_out),
        sites=_rank_sites(held_out),
        personalized_sites=_rank_sites(metrics.get("own_copies", {})),
        unpersonalized_names=_find_unpersonalized_sites(metrics),
        GainOutcome=GainOutcome,
        site_charts=_create_site_charts(metrics, row_noun),
        plotted_member=member_name,
        learning_charts=list(
            charts.iter_learning_curves({f"validation {row_noun}s": history}, row_noun)
        ),
        roc_pr_charts=charts.create_roc_pr_charts(results, metrics.get("class_curves"), threshold),
    )


def _select_history(metrics: Metrics) -> tuple[str | None, Metrics]:
    """Return the name of a blend's member with the largest weight, and the rounds to plot."""
    if not (blend := metrics.get("blend")):
        return None, metrics
    name = max(blend["weights"], key=blend["weights"].get)
    return name, blend["members"].get(name, metrics)


def _rank_sites(metrics: Metrics) -> dict[str, Metrics]:
    """Return the metrics of each site that has test rows, lowest accuracy first."""
    sites = {name: site for name, site in (metrics.get("sites") or {}).items() if site["rows"]}
    ranks = {
        name: (site["accuracy"], min(get_accuracy_range(site)), -site["rows"])
        for name, site in sites.items()
    }
    return {name: sites[name] for name in sorted(ranks, key=ranks.__getitem__)}


def _find_unpersonalized_sites(metrics: Metrics) -> set[str]:
    """Return the sites whose personalized model equals the global model."""
    return {
        name
        for name, adaptation in metrics.get("adaptation", {}).items()
        if not (adaptation["own_weights"] or adaptation["own_threshold"])
    }


def _create_site_charts(metrics: Metrics, row_noun: str) -> list[Chart]:
    sites = _rank_sites(metrics["held_out"])
    if len(sites) < _MIN_SITES_FOR_CHARTS or has_only_normal_rows(metrics["held_out"]):
        return []
    global_accuracies = [site["accuracy"] for site in sites.values()]
    accuracies = {"global model": global_accuracies}
    personalized_sites = _rank_sites(metrics.get("own_copies", {}))
    if personalized_sites and personalized_sites != sites:
        accuracies["personalized models"] = [
            site["accuracy"] for site in personalized_sites.values()
        ]
    row_counts = [site["rows"] for site in sites.values()]
    series = ChartSeries(row_counts, global_accuracies, "global model at one site", style="dots")
    axes = ChartAxis(f"held-out {row_noun}s", "integer"), ChartAxis("accuracy", "percent")
    caption = f"A site with few {row_noun}s can have low accuracy by chance."
    return [
        charts.create_site_ranking_chart(accuracies),
        charts.create_chart("Accuracy by site size", [series], *axes, caption),
    ]


def _iter_site_findings(metrics: Metrics, row_noun: str) -> Iterator[ReportFinding]:
    if len(metrics["sent"]["sites"]) < 2:
        return
    held_out = metrics["held_out"]
    sites = _rank_sites(held_out)
    if sites:
        yield _describe_worst_site(next(iter(sites)), held_out, row_noun)
    elif held_out["rows"]:
        yield ReportFinding("Worst site", "Unknown", "The protections reveal only sums over sites.")
    finding = _describe_gain(metrics, row_noun)
    text = Markup(finding.text)
    if sites:
        ranges = [
            (get_accuracy_range(site), get_accuracy_range(sites[name]))
            for name, site in _rank_sites(metrics.get("own_copies", {})).items()
        ]
        better_count = sum(min(personalized) > max(shared) for personalized, shared in ranges)
        worse_count = sum(max(personalized) < min(shared) for personalized, shared in ranges)
        if better_count or worse_count:
            better_sites = format_count(better_count, "site")
            text += f" Personalized models are better than the global model at {better_sites}"
            text += f", and worse at {worse_count:,}." if worse_count else "."
    yield finding._replace(text=text)


def _describe_gain(metrics: Metrics, row_noun: str) -> ReportFinding:
    title = "Gain from federation"
    if not (gain := metrics.get("gain")):
        if "privacy" in metrics or not metrics["held_out"]["confusion"]:
            return ReportFinding(title, "Private", "Each site measures its own, and keeps it.")
        return ReportFinding(title, "Not measured", f"It needs labeled, held-out {row_noun}s.")
    low, high = map(format_signed, gain["interval"])
    text = (
        "Points of accuracy over each site's best local-only model, with a 95% confidence "
        f"interval of {low} to {high}."
    )
    counts = Counter(site["outcome"] for site in gain["sites"].values())
    if counts:
        text += (
            f" Of {format_count(counts.total(), 'site')}, the gain is significant at "
            f"{counts[GainOutcome.GAIN]:,}, and the loss at {counts[GainOutcome.LOSS]:,}."
        )
    is_warning = GainOutcome.LOSS in (gain["outcome"], *counts)
    return ReportFinding(title, format_signed(gain["points"]), text, is_warning)


def _describe_worst_site(name: str, held_out: Metrics, row_noun: str) -> ReportFinding:
    site = held_out["sites"][name]
    support = format_count(site["rows"], f"held-out {row_noun}")
    if has_only_normal_rows(held_out):
        rate = site["false_alarm_rate"]
        text = Markup("At {}, on {}.").format(format_user_text(name), support)
        return ReportFinding(
            "Highest alert rate", format_percent(rate), text if rate else "No site raised an alert."
        )
    if site["accuracy"] == 100:
        text = Markup("Every site classifies all its held-out {}s correctly.").format(row_noun)
    else:
        text = Markup("Accuracy at {}, on {}. The mean over sites is {}.").format(
            format_user_text(name), support, format_percent(held_out["fairness"]["mean"])
        )
    low, high = get_accuracy_range(site)
    if low < high and site["accuracy"] < 100:
        text += f" The site reports only a range: {format_percent(low)} to {format_percent(high)}."
    _, upper_bound = compute_wilson_interval(high, site["rows"])
    is_warning = upper_bound < held_out["accuracy"] - _SITE_WARNING_GAP
    return ReportFinding("Worst site", format_percent(site["accuracy"]), text, is_warning)
