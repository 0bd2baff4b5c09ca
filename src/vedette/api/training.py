"""`vedette.train`: read the sites' data, simulate the federation and write the run."""

from typing import Any

from vedette.api.model import DataSources, StrPath, to_training_data
from vedette.api.run import CHECKPOINT_DIRECTORY, Run, prepare_output_directory
from vedette.errors import ErrorCode, InputError
from vedette.extras import translate_import_errors
from vedette.federation.checkpoint import Checkpoint
from vedette.io.tables.table import DataSource
from vedette.progress import logger
from vedette.training.inputs import resolve_inputs


@translate_import_errors()
def train(
    data: DataSources | None = None,
    output: StrPath | None = None,
    *,
    test: DataSource | None = None,
    config: StrPath | None = None,
    resume: bool = False,
    **options: Any,
) -> Run:
    """Train one model across the sites in `data`: paths, or polars or pandas frames.

    A dict maps each site's name to its data.
    `options` are those of `vedette train`, with underscores. If `output` is set, the run is written
    to that directory and checkpointed there after each round.
    """
    if resume and output is None:
        raise InputError(
            "resume requires output, the directory of the run to continue.",
            ErrorCode.MISSING_OPTION,
        )
    output_directory = None if output is None else prepare_output_directory(output, resume)
    inputs = resolve_inputs(to_training_data(data), test, config, **options)
    settings = inputs.settings
    checkpoint = None
    if output_directory:
        checkpoint = Checkpoint(output_directory / CHECKPOINT_DIRECTORY, settings)
        settings = checkpoint.settings
    input_datasets = inputs._replace(settings=settings).read_datasets()

    # These import PyTorch, which takes seconds, so invalid data or options are reported first.
    from vedette.api.simulation import audit_test_overlap, run_simulation
    from vedette.training.partition import repartition_datasets

    site_datasets = repartition_datasets(input_datasets, settings)
    run = run_simulation(site_datasets, settings, checkpoint)
    try:
        if inputs.test is not None:
            run.metrics["test"] = run.model.evaluate(inputs.test)
            audit_test_overlap(run, site_datasets, inputs.test)
    finally:  # The model is saved even if the test data is invalid.
        if output_directory:
            run.write_outputs(output_directory)
            if inputs.test is not None and "test" not in run.metrics:
                logger.warning(
                    f"Wrote the model to {output_directory}. Test it with `vedette evaluate`."
                )
    return run
