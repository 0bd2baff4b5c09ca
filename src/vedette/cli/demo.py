"""The demo command: `hunt` on synthetic logs, and then what federating adds."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

import vedette
from vedette.cli.display import JsonObject, print_alerts, print_line
from vedette.cli.incident_list import print_ranking
from vedette.extras import import_optional_module
from vedette.progress import format_count, suppress_progress


def run_demo_command(
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="RUN", help="Save the run and its data here."),
    ] = None,
) -> None:
    """Hunt for an intruder in synthetic Zeek logs, then federate three sites. Runs offline.

    Example: vedette demo -o demo-run
    """
    import_optional_module("vedette.api.training")  # Reports a missing extra before any output.
    from vedette.api.run import prepare_output_directory

    output_directory = prepare_output_directory(output, resume=False) if output else None
    with tempfile.TemporaryDirectory() as temporary_directory:
        _show_hunt(Path(temporary_directory))
        _show_federation(Path(temporary_directory), output_directory)


def _show_hunt(data_directory: Path) -> None:
    from vedette.experiments.demo import INTRUSION_DIRECTORY, write_intrusion_logs

    print_line("1. Hunt, with no training, in one day of a synthetic office's Zeek logs.")
    print_line()
    write_intrusion_logs(data_directory / INTRUSION_DIRECTORY)
    result = vedette.hunt(data_directory / INTRUSION_DIRECTORY)
    first_host, *other_hosts = result.hosts
    own_incidents = [item for item in result.incidents if item.local_host == first_host.address]
    print_ranking([first_host], own_incidents)
    print_line(result.summarize())
    print_line(f"{format_count(len(other_hosts), 'other host')} with incidents rank lower.")
    print_line()


def _show_federation(data_directory: Path, output_directory: Path | None) -> None:
    from vedette.api.run import write_config
    from vedette.experiments.demo import (
        LABELS_FILENAME,
        NEXT_DAY_FILENAME,
        SITE_NETWORKS,
        write_demo_data,
    )

    print_line(f"2. Federate three synthetic sites: {', '.join(SITE_NETWORKS)}.")
    print_line()
    print_line("Only the office has seen, and labeled, an implant that connects at random times.")
    write_demo_data(data_directory)
    site_directories = [data_directory / site for site in SITE_NETWORKS]
    run = vedette.train(site_directories, output_directory, labels=data_directory / LABELS_FILENAME)
    model_bytes = run.metrics["model_bytes"]
    print_line(f"Without sharing flows, the sites trained a model of {model_bytes:,} bytes.")
    with suppress_progress():
        local_model = vedette.train(data_directory / "plant").model
    next_day_log = data_directory / NEXT_DAY_FILENAME
    alert_path = output_directory / "alerts.json" if output_directory else None
    local_alerts = list(vedette.watch(local_model, next_day_log, once=True))
    federated_alerts = list(vedette.watch(run.sites["plant"], next_day_log, alert_path, once=True))
    if output_directory:
        shutil.copytree(data_directory, output_directory / "data")
        relocated_settings = run.settings.with_overrides(
            data=[f"data/{site}" for site in SITE_NETWORKS], labels=f"data/{LABELS_FILENAME}"
        )
        write_config(output_directory, relocated_settings)
    print_line()
    print_line("The next day, the implant reaches the plant, calls a new server and scans ports.")
    print_line(f"Trained on its own logs, the plant reports: {_format_types(local_alerts)}.")
    print_line(f"Trained with the others, the plant reports: {_format_types(federated_alerts)}.")
    print_line()
    print_alerts(federated_alerts)


def _format_types(alerts: list[JsonObject]) -> str:
    """List the distinct incident types of `alerts`, in order of appearance."""
    types = dict.fromkeys(event["alert"]["metadata"]["vedette_kind"][0] for event in alerts)
    return ", ".join(types) or "nothing"
