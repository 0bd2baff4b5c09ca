"""The train, compare and reproduce commands, which require the `train` extra."""

import secrets
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import vedette
from vedette.cli.display import (
    escape_control_characters,
    print_json,
    print_line,
)
from vedette.cli.options import (
    JsonOption,
    OutputDirectoryOption,
    ResumeOption,
    SiteDataArgument,
    add_setting_options,
)
from vedette.cli.results import print_comparison, print_reproduction, print_run_summary


@add_setting_options()
def run_train_command(
    output: OutputDirectoryOption,
    data: SiteDataArgument = None,
    resume: ResumeOption = False,
    **options: Any,
) -> None:
    """Train one model across sites, simulated on this machine.

    Example: vedette train east.csv west.csv --label kind -o run
    """
    run = vedette.train(data, output, resume=resume, **options)
    print_run_summary(run.metrics, output, run.site_gains)
    if len(run.personalized_model_files) > 1:
        print_line(f"Wrote each site's personalized model to {output / 'sites'}.")
    print_line(_format_report_path(output))


@add_setting_options(excluded={"model", "strategy"})
def run_compare_command(
    output: OutputDirectoryOption,
    data: SiteDataArgument = None,
    model: Annotated[
        str | None, Option(metavar="A,B", help="The model families to compare: {models}.")
    ] = None,
    strategy: Annotated[
        str | None, Option(metavar="A,B", help="The strategies to compare: {strategies}.")
    ] = None,
    seeds: Annotated[int, Option(min=1, metavar="N", help="Repeat with N seeds.")] = 3,
    metric: Annotated[
        Literal["accuracy", "macro_f1", "auc", "detection_rate", "false_alarm_rate"],
        Option(
            metavar="NAME",
            help="The metric to print: accuracy, macro_f1, auc, detection_rate, false_alarm_rate.",
        ),
    ] = "accuracy",
    **options: Any,
) -> None:
    """Compare local, federated and pooled training, to show what each site gains by joining.

    Example: vedette compare east.csv west.csv --label kind --strategy fair,fedavg -o run
    """
    comparison = vedette.compare(
        data, output, models=model, strategies=strategy, seeds=seeds, **options
    )
    # Imported after `vedette.compare`, which reports a missing extra.
    from vedette.report.comparison import format_comparison_headline

    print_comparison(comparison, metric)
    print_line(format_comparison_headline(comparison))
    print_line(_format_report_path(output))


def run_reproduce_command(
    name: Annotated[
        str, Argument(metavar="NAME", help="dual-engine, shff, inception-attention or desert.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="RUN", help="The output directory. Default: temporary."),
    ] = None,
    full: Annotated[
        bool, Option("--full", help="Run at the paper's scale, which takes hours.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Run a paper's experiments, and print the measured and the published results.

    Example: vedette reproduce dual-engine
    """
    output_directory = output or Path(tempfile.gettempdir(), f"vedette-{secrets.token_hex(4)}")
    rows = vedette.reproduce(name, output_directory, full)
    print(escape_control_characters(_format_report_path(output_directory)), file=sys.stderr)
    if as_json:
        print_json({"rows": rows})
    else:
        print_reproduction(rows)


def _format_report_path(output_directory: Path) -> str:
    return f"The report is {output_directory / 'report.html'}."
