"""`vedette.compare`: run one trial per seed, and aggregate the metrics."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

from vedette.api.model import DataSources, StrPath, to_training_data
from vedette.api.run import (
    METRICS_FILENAME,
    REPORT_FILENAME,
    prepare_output_directory,
    write_config,
    write_json,
)
from vedette.config.settings import Settings
from vedette.errors import ErrorCode, InputError
from vedette.extras import translate_import_errors
from vedette.federation.dataset import SiteDataset
from vedette.io.files import write_atomically
from vedette.io.tables.table import DataSource
from vedette.progress import logger, show_progress_bar
from vedette.scoring.metrics import Metrics, summarize_runs
from vedette.training.inputs import resolve_inputs

_UNAVERAGED_KEYS = ("classes", "confusion", "curve")
_RUN_DETAIL_KEYS = ("rounds", "kept_round", "quantisation", "class_curves", "sent", "privacy")


@translate_import_errors()
def compare(
    data: DataSources | None = None,
    output: StrPath | None = None,
    *,
    models: Sequence[str] | None = None,
    strategies: Sequence[str] | None = None,
    seeds: int = 3,
    test: DataSource | None = None,
    config: StrPath | None = None,
    **options: Any,
) -> Metrics:
    """Compare local-only, federated and pooled training for each model, strategy and seed.

    Returns each metric as its mean and standard deviation over seeds.
    """
    output_directory = None if output is None else prepare_output_directory(output, resume=False)
    inputs = resolve_inputs(to_training_data(data), test, config, **options)
    settings = inputs.settings
    if seeds < 1 or not settings.test_share:
        raise InputError(
            "compare requires --seeds of at least 1 and a --test-share above 0, but they are "
            f"{seeds} and {settings.test_share}.",
            ErrorCode.INVALID_OPTION,
        )
    strategy_names = _parse_names(strategies or settings.strategy)
    for strategy in strategy_names:  # A strategy may require another default model.
        resolved = inputs.domain.resolve_settings(
            settings.model_copy(update={"strategy": strategy})
        )
        if resolved.model != inputs.settings.model:
            settings = settings.with_overrides(model=resolved.model)
    model_names = _parse_names(models or settings.model)
    # Validate every arm's settings before any arm trains.
    for model, strategy in product(model_names, strategy_names):
        arm_settings = settings.with_overrides(model=model, strategy=strategy)
        if arm_settings.options:
            arm_settings.to_resolved_dict()
    trial_settings = [settings.with_overrides(seed=settings.seed + index) for index in range(seeds)]
    comparison = _run_trials(
        inputs.read_datasets(), inputs.test, trial_settings, model_names, strategy_names
    )
    for note in comparison["notes"]:
        logger.warning(note)
    if output_directory:
        from vedette.report.comparison import render_comparison_report

        write_config(output_directory, settings)
        write_json(output_directory / METRICS_FILENAME, comparison)
        report = render_comparison_report(comparison, settings)
        write_atomically(output_directory / REPORT_FILENAME, report)
    return comparison


def _run_trials(
    datasets: Sequence[SiteDataset],
    test_source: DataSource | None,
    trial_settings: Sequence[Settings],
    model_names: Sequence[str],
    strategy_names: Sequence[str],
) -> Metrics:
    from vedette.experiments.trial import ComparisonArm, ComparisonTrial

    results: dict[ComparisonArm, list[Metrics]] = defaultdict(list)
    details: dict[ComparisonArm, Metrics] = {}
    data_audit: Metrics = {}
    notes: list[str] = []
    with show_progress_bar("Comparing", None, "results") as update_progress:
        for settings in trial_settings:
            trial = ComparisonTrial(datasets, test_source, settings)
            for model_name in model_names:
                for arm, metrics, run in trial.run_arms(model_name, strategy_names):
                    results[arm].append(_omit_keys(metrics, _UNAVERAGED_KEYS))
                    if run and arm not in details:
                        first_seed = _omit_keys(metrics, ("sites", "test"))
                        first_seed |= {
                            key: run.metrics[key] for key in _RUN_DETAIL_KEYS if key in run.metrics
                        }
                        details[arm] = {"first_seed": first_seed}
                    update_progress(sum(map(len, results.values())))
            data_audit = data_audit or trial.data_audit
            notes += trial.notes
    arms = [
        arm._asdict() | summarize_runs(seed_metrics) | details.get(arm, {})
        for arm, seed_metrics in results.items()
    ]
    unique_notes = list(dict.fromkeys(notes))
    return {"seeds": len(trial_settings), "arms": arms, "notes": unique_notes} | data_audit


def _omit_keys(metrics: Metrics, keys: Sequence[str]) -> Metrics:
    return {key: value for key, value in metrics.items() if key not in keys}


def _parse_names(names: Sequence[str]) -> list[str]:
    """Return the unique names in a sequence, or in a comma- or space-separated string."""
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    return list(dict.fromkeys(names))
