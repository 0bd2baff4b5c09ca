"""The predict, evaluate, calibrate, map, export, inspect and data commands."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import vedette
from vedette.cli.display import print_json
from vedette.cli.inspection import print_inspection
from vedette.cli.options import (
    DataArgument,
    ForceOption,
    HomeNetOption,
    JsonOption,
    LabelFileOption,
    LabelOption,
    ModelArgument,
    ThreadsOption,
)
from vedette.cli.results import print_evaluation, print_map_areas
from vedette.io.files import check_output
from vedette.progress import format_count, logger, show_progress_bar

if TYPE_CHECKING:
    import polars as pl


def run_predict_command(
    model: ModelArgument,
    data: DataArgument,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="A .csv, .parquet or .jsonl file.")
    ],
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add each class's calibrated probability.")
    ] = False,
    explain: Annotated[
        bool,
        Option(
            "--explain", help="Add `reasons`: the columns that contribute most, with their values."
        ),
    ] = False,
    passthrough: Annotated[
        str, Option(metavar="COL,...", help="Copy these input columns.", show_default=False)
    ] = "",
    threads: ThreadsOption = 1,
    force: ForceOption = False,
) -> None:
    """Score each row, in input order. Files may be larger than memory.

    Example: vedette predict run/model.vedette today.csv -o scores.csv
    """
    from vedette.api.model import parse_column_names
    from vedette.api.output_types import create_predict_output_type, mark_as_predict_output
    from vedette.io.tables.writers import get_output_suffix, write_table

    get_output_suffix(output)  # Rejects an unsupported format before scoring starts.
    loaded_model = vedette.load(model)
    output_type = create_predict_output_type(parse_column_names(passthrough))
    check_output(output, output_type, [model, *data], force=force)
    batches = loaded_model.predict_batches(
        data, threads, probabilities=probabilities, explain=explain, passthrough=passthrough
    )
    row_count = write_table(_iter_with_progress(batches), output)
    mark_as_predict_output(output)
    logger.warning(f"Wrote {format_count(row_count, 'row')} to {output}.")


def run_evaluate_command(
    model: ModelArgument,
    data: DataArgument,
    site_column: Annotated[
        str | None, Option(metavar="COL", help="Also report metrics for each site in this column.")
    ] = None,
    label: LabelOption = None,
    threads: ThreadsOption = 1,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a model on labeled data.

    Example: vedette evaluate run/model.vedette test.csv
    """
    with show_progress_bar("Scoring"):
        metrics = vedette.load(model).evaluate(data, site_column, label, threads)
    (print_json if as_json else print_evaluation)(metrics)


def run_calibrate_command(
    model: ModelArgument,
    data: DataArgument,
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="MODEL2",
            help="The file to write. To replace a trained MODEL, add --force.",
        ),
    ],
    false_alarm_rate: Annotated[
        float | None,
        Option(
            metavar="P", help="The fraction of normal rows that may alert. Default: the model's."
        ),
    ] = None,
    alerts_per_day: Annotated[
        float | None,
        Option(metavar="N", help="The alert budget, in incidents per day. Default: the model's."),
    ] = None,
    home_net: HomeNetOption = None,
    labels: LabelFileOption = None,
    label: LabelOption = None,
    held_out: Annotated[
        bool, Option("--held-out", help="Declare that the model was trained on no row of DATA.")
    ] = False,
    force: ForceOption = False,
) -> None:
    """Calibrate a model's thresholds on one site's data. Does not require PyTorch.

    Example: vedette calibrate run/model.vedette logs/ -o branch.vedette
    """
    from vedette.api.output_types import CALIBRATE_OUTPUT

    # MODEL is not a protected input: replacing it atomically updates a running `watch`.
    check_output(output, CALIBRATE_OUTPUT, [*data, labels], force=force)
    original = vedette.load(model)
    calibrated = vedette.calibrate(
        original,
        data,
        false_alarm_rate,
        alerts_per_day=alerts_per_day,
        home_net=home_net or (),
        labels=labels,
        label=label,
        held_out=held_out,
    )
    calibrated.save(output, force=force)
    previous_threshold = original.model_file.extra_sections["calibration"].metadata["threshold"]
    calibration = calibrated.model_file.extra_sections["calibration"].metadata
    logger.warning(
        f"Wrote {output}. The threshold was {previous_threshold:.4f} and is now "
        f"{calibration['threshold']:.4f}, calibrated on "
        f"{calibration['normal_rows']:,} normal rows for a false alarm rate of "
        f"{calibration['false_alarm_rate']:g}."
    )


def run_map_command(
    model: ModelArgument,
    scene: Annotated[Path, Argument(metavar="SCENE.tif", help="A GeoTIFF of any size.")],
    output: Annotated[Path, Option("--output", "-o", metavar="MAP.tif", help="The map to write.")],
    since: Annotated[
        Path | None, Option(metavar="OLD.tif", help="Report the changes since this earlier map.")
    ] = None,
    tile: Annotated[
        int | None, Option(metavar="N", help="The tile size in pixels. Default: as in training.")
    ] = None,
    stride: Annotated[
        int | None, Option(metavar="N", help="The tile stride in pixels. Less gives a finer map.")
    ] = None,
    bands: Annotated[
        str | None,
        Option(metavar="R,G,B", help="The bands to use, such as 4,3,2. Default: from the tags."),
    ] = None,
    white: Annotated[
        float | None,
        Option(metavar="VALUE", help="The white level of a scene with over 8 bits per sample."),
    ] = None,
    unknown: Annotated[bool, Option(help="Mark out-of-distribution tiles as unknown.")] = True,
    threads: ThreadsOption = 0,
    as_json: JsonOption = False,
    force: ForceOption = False,
) -> None:
    """Classify a scene into a land-cover map, and report the area of each class.

    Example: vedette map run/model.vedette scene.tif -o map.tif
    """
    summary = vedette.load(model).map(
        scene,
        output,
        since=since,
        tile=tile,
        stride=stride,
        bands=bands,
        white=white,
        unknown=unknown,
        threads=threads,
        force=force,
    )
    (print_json if as_json else print_map_areas)(summary)
    logger.warning(f"Wrote {', '.join(reversed(summary['files'].values()))}.")


def run_export_command(
    model: ModelArgument,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.onnx", help="The file to write.")
    ],
    force: ForceOption = False,
) -> None:
    """Export a model to ONNX. Requires the train extra.

    Example: vedette export run/model.vedette -o model.onnx
    """
    vedette.load(model).export(output, force=force)
    logger.warning(f"Wrote {output}.")


def run_inspect_command(
    path: Annotated[Path, Argument(metavar="MODEL|DATA", help="A .vedette file, or any data.")],
    label: LabelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Describe a model, flows or images, or audit a table for leakage.

    Example: vedette inspect run/model.vedette
    """
    (print_json if as_json else print_inspection)(vedette.inspect(path, label))


def run_data_get_command(
    name: Annotated[str, Argument(metavar="NAME", help="nsl-kdd, ton-iot or cic-ids2017.")],
) -> None:
    """Download a public dataset into the cache, and print its directory.

    Example: vedette data get nsl-kdd
    """
    from vedette.experiments import datasets

    with show_progress_bar("Downloading", None, "bytes") as set_progress:
        directory = datasets.download_dataset(
            name, lambda _file, byte_count, _total: set_progress(byte_count)
        )
    logger.warning(f"Please cite: {datasets.PUBLIC_DATASETS[name].citation}")
    print(directory)


def _iter_with_progress(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    row_count = 0
    with show_progress_bar("Scoring", None, "rows") as set_progress:
        for batch in batches:
            row_count += batch.height
            set_progress(row_count)
            yield batch
