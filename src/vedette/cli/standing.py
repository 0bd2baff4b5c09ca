"""The status and rollback commands, for the directory of a standing coordinator or site."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import vedette
from vedette.cli.display import JsonObject, format_list, print_json, print_line, print_table
from vedette.cli.inspection import format_timestamp, print_fields
from vedette.cli.options import JsonOption
from vedette.errors import ErrorCode, InputError

_MAX_LISTED_SITES = 6

_DirectoryArgument = Annotated[
    Path,
    Argument(metavar="DIR", help="The --output of `serve --schedule` or `join --standing`."),
]


def run_status_command(directory: _DirectoryArgument, json: JsonOption = False) -> None:
    """Show the model, cycles, sites and problems of a standing federation.

    Example: vedette status /var/lib/vedette/cycles
    """
    status = vedette.get_status(directory)
    if json:
        print_json(status)
        return
    print_fields(_describe_service(status))
    print_line()
    if sites := status.get("sites"):
        rows = ([name, *_describe_site(site)] for name, site in sites.items())
        print_table(["site", "state", "model", "certificate expires"], rows, text_column_count=4)
    if cycles := status["cycles"]:
        headings = ["cycle", "started (UTC)", "state", "model", "parent", "sites"]
        column_count = len(headings) - bool(status["site_name"])  # A site does not know the others.
        cycle_rows = (_describe_cycle(cycle, status)[:column_count] for cycle in reversed(cycles))
        print_table(headings[:column_count], cycle_rows, text_column_count=column_count)
    for problem in status["problems"]:
        print_line(f"{problem['message']} [{problem['code']}]")


def run_rollback_command(
    directory: _DirectoryArgument,
    to: Annotated[
        str | None,
        Option(metavar="ID", help="A model's id or cycle number. Default: the previous model."),
    ] = None,
    unpin: Annotated[bool, Option("--unpin", help="Use new cycles' models again.")] = False,
) -> None:
    """Return to an earlier model and pin it: at every site, or in a site's DIR at that site.

    Example: vedette rollback /var/lib/vedette/cycles
    """
    if not unpin:
        model_id = vedette.roll_back(directory, to)
        print_line(f"Model {model_id} is current, and pinned. Cycles continue, but their models")
        print_line(f"are not used until you run: vedette rollback {directory} --unpin")
        return
    if to:
        raise InputError("Specify only one of --to and --unpin.", ErrorCode.CONFLICTING_OPTIONS)
    vedette.unpin_model(directory)
    if vedette.get_status(directory)["site_name"]:
        print_line("Unpinned. The site follows the federation's current model.")
    else:
        print_line("Unpinned. The model of the next cycle to finish becomes current.")


def _describe_service(status: JsonObject) -> dict[str, str]:
    role = f"site {status['site_name']}" if status["site_name"] else "coordinator"
    fields = {"service": f"{role}, {'running' if status['is_running'] else 'stopped'}"}
    if "coordinator" in status:
        state = "connected" if status["is_connected"] else "not connected"
        fields["coordinator"] = f"{status['coordinator']}, {state}"
    pin_suffix = ", pinned" if status["is_pinned"] else ""
    fields["model"] = f"{status['current_id'] or 'none yet'}{pin_suffix}"
    if "schedule" in status:
        fields["schedule"] = f"{status['schedule']} (UTC), with a quorum of {status['quorum']}"
    if status["is_running"] and status.get("next_cycle_time"):
        fields["next cycle"] = f"{format_timestamp(status['next_cycle_time'])} UTC"
    for name, key in ("certificate", "certificate_expiry_time"), ("CA", "authority_expiry_time"):
        if key in status:
            fields[name] = f"expires on {_format_date(status[key])}"
    return fields


def _describe_site(site: JsonObject) -> list[str | None]:
    state = "connected" if site["is_connected"] else "absent"
    if site["error_code"]:
        state += f", last cycle failed [{site['error_code']}]"
    model = site["model_id"] and site["model_id"] + (", pinned" if site["is_pinned"] else "")
    return [state, model, _format_date(site["certificate_expiry_time"])]


def _describe_cycle(cycle: JsonObject, status: JsonObject) -> list[str | None]:
    model = None
    if cycle["id"] == status["current_id"]:
        model = "current"
    elif cycle["has_model"]:
        model = "rolled back" if cycle["is_rolled_back"] else "stored"
    start = format_timestamp(cycle["started_at"])
    site_names = format_list(cycle["site_names"], _MAX_LISTED_SITES) or None
    return [cycle["id"], start, cycle["state"], model, cycle["parent_id"], site_names]


def _format_date(epoch_seconds: float) -> str:
    return format_timestamp(epoch_seconds)[:10]
