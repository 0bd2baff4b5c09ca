"""Run a federation, and audit its test data for overlap."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import polars as pl

from vedette.api.model import Model
from vedette.api.run import Run
from vedette.config.settings import Settings
from vedette.errors import ErrorCode, InputError
from vedette.features.audit import compute_row_digests
from vedette.federation.checkpoint import Checkpoint
from vedette.federation.coordinator import Federation
from vedette.federation.dataset import SiteDataset
from vedette.federation.transport import MeteredTransport
from vedette.io.tables.table import DataSource
from vedette.progress import logger
from vedette.training import notes
from vedette.training.domain import DomainTraining, get_domain_training
from vedette.training.pipeline import train_model
from vedette.training.preparation import Preparation
from vedette.training.simulation import Simulation


def check_device(name: str) -> None:
    """Raise `InputError` if `--device` is unavailable. Only CUDA requires importing PyTorch."""
    if name == "cuda":
        from vedette.federation.algorithms.learner import select_device

        select_device(name)


def run_simulation(
    datasets: Sequence[SiteDataset], settings: Settings, checkpoint: Checkpoint | None = None
) -> Run:
    """Train across `datasets`, each of which is a site simulated in this process."""
    check_device(settings.device)
    if len(datasets) > 1 and settings.requires_pooled_data():
        raise InputError(
            f"--model {settings.model} requires pooled data, so it cannot train across "
            f"{len(datasets)} sites. Pool them with --sites 1, or choose another model.",
            ErrorCode.UNSUPPORTED_MODEL,
        )
    return train_simulation(Simulation(datasets, settings, checkpoint), datasets)


def train_simulation(simulation: Simulation, datasets: Sequence[SiteDataset]) -> Run:
    """Train the prepared `simulation` of `datasets`."""
    run = train_federation(
        simulation.federation,
        simulation.metered_transport,
        simulation.domain,
        simulation.preparation,
        simulation.checkpoint,
    )
    model_files = {
        name: site.create_own_model(run.model.model_file)
        for name, site in simulation.host.sites.items()
    }
    shared, site_models = simulation.domain.localize_simulated_models(
        run.model.model_file, model_files, datasets, run.settings
    )
    model = run.model if shared is run.model.model_file else Model(shared)
    gains = {name: site.gain for name, site in simulation.host.sites.items() if site.gain}
    return replace(run, model=model, personalized_model_files=site_models, site_gains=gains)


def train_federation(
    federation: Federation,
    metered_transport: MeteredTransport,
    domain: DomainTraining,
    preparation: Preparation,
    checkpoint: Checkpoint | None,
) -> Run:
    """Train a prepared federation, simulated or networked. Personalized models stay at sites."""
    messages = _log_notes(
        domain.describe_data(preparation),
        notes.describe_preparation(preparation, domain),
        notes.describe_withheld_classes(federation, preparation),
    )
    result = train_model(federation, domain, preparation, checkpoint)
    messages += _log_notes(
        federation.protections.describe_result(result.metrics),
        notes.describe_training_result(result, preparation),
    )
    metrics = result.metrics | {
        "model_bytes": len(result.model_file.to_bytes()),
        "left_out": preparation.excluded_columns,
        "deciding_columns": preparation.leaking_columns,
        "audit": preparation.audit or {"deciding_columns": preparation.leaking_columns},
        "notes": [*federation.roster.notes, *messages],
        "sent": metered_transport.summarize_usage(federation.queries),
    }
    if result.training_state:
        metrics |= {
            "kept_round": result.training_state.best_round,
            "rounds": result.training_state.history,
        }
    return Run(Model(result.model_file), {}, metrics, federation.settings)


def audit_test_overlap(
    run: Run, site_datasets: Sequence[SiteDataset], test_source: DataSource
) -> None:
    """Add to `run.metrics` the number of test rows whose features occur in the training data.

    The caller holds both datasets, so no message is sent.
    """
    model_file = run.model.model_file
    domain = get_domain_training(site_datasets[0].domain_name)
    batches = domain.iter_test_features(model_file, test_source)
    if batches is None:
        return
    numeric_columns = model_file.schema.numeric_columns
    categorical_columns = list(model_file.schema.vocabularies)
    training_digests = [
        dataset.digest_features(numeric_columns, categorical_columns).rounded
        for dataset in site_datasets
    ]
    test_digests = [
        compute_row_digests(
            len(batch),
            map(batch.get_column, numeric_columns),
            map(batch.get_column, categorical_columns),
        ).rounded
        for batch in batches
    ]
    is_in_training = pl.Series(np.concatenate(test_digests)).is_in(
        pl.Series(np.concatenate(training_digests)).implode()
    )
    row_count = len(is_in_training)
    overlap_count = int(is_in_training.sum())
    run.metrics["audit"] |= {"test_rows": row_count, "test_rows_in_training": overlap_count}
    if overlap_count:
        note = (
            f"{overlap_count:,} of the {row_count:,} rows of --test "
            f"({overlap_count / row_count:.1%}) have the same features as a training row. A model "
            "can classify those by memorization."
        )
        run.metrics["notes"] += _log_notes([note])


def _log_notes(*groups: Iterable[str]) -> list[str]:
    """Log the messages in `groups`, and return them as one list."""
    messages = list(chain(*groups))
    for message in messages:
        logger.warning(message)
    return messages
