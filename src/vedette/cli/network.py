"""The enroll, serve and join commands, which require the `federate` extra."""

import json
import signal
import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import vedette
from vedette.cli.display import JsonObject, format_list, print_line, print_table
from vedette.cli.options import (
    LabelFileOption,
    OutputDirectoryOption,
    ResumeOption,
    add_setting_options,
)
from vedette.cli.results import print_run_summary
from vedette.config.groups import format_flag
from vedette.errors import ErrorCode, InputError

_MAX_LISTED_ARRAYS = 4
_STANDING_PANEL = "Standing federation"
_SIMULATION_OPTIONS = {"sites", "split", "site_column", "miss_rate"}
_SITE_FILE_OPTIONS = {"labels", "polygons", "previous_run", "verdicts"}
"""These name one site's files, so they are options of `join`."""

_MetricsOption = Annotated[
    str | None,
    Option(
        metavar="[HOST:]PORT",
        help="Serve Prometheus metrics. The default host is 127.0.0.1.",
        rich_help_panel=_STANDING_PANEL,
    ),
]


def _create_policy_option(*flags: str, metavar: str | None = None, help: str) -> Any:
    return Option(*flags, metavar=metavar, help=help, rich_help_panel="Site policy")


def run_enroll_command(
    sites: Annotated[
        list[str] | None,
        Argument(metavar="SITE", help="Site names or SITE.request files. Omit to list the sites."),
    ] = None,
    state: Annotated[
        Path | None,
        Option(metavar="DIR", help="The federation's state directory. It contains private keys."),
    ] = None,
    address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="The address that sites connect to. Required initially."),
    ] = None,
    days: Annotated[int, Option(metavar="N", help="The validity of an invite, in days.")] = 365,
    renew: Annotated[bool, Option("--renew", help="Issue new invites to enrolled sites.")] = False,
    remove: Annotated[bool, Option("--remove", help="Revoke these sites permanently.")] = False,
    request: Annotated[
        bool, Option("--request", help="At a site: generate a private key and a signing request.")
    ] = False,
) -> None:
    """Authorize sites to join, and write an invite for each.

    Example: vedette enroll east north west --state fed --address hub.example.org:8443
    """
    if renew + remove + request > 1:
        raise InputError(
            "Specify only one of --renew, --remove and --request.", ErrorCode.CONFLICTING_OPTIONS
        )
    if not (state or request):
        raise InputError(
            "Specify the federation's state directory with --state.", ErrorCode.MISSING_OPTION
        )
    state = state or Path()
    if not (sites or address or renew or remove or request):
        expiry_dates = vedette.enrolled(state)
        print_table(["site", "invite expires"], expiry_dates.items(), text_column_count=2)
    elif not sites:
        raise InputError("Specify at least one SITE.", ErrorCode.MISSING_OPTION)
    elif request:
        for site in sites:
            path = vedette.request_invite(site, state)
            print_line(
                f"Wrote {path} for the coordinator. Keep {path.with_suffix('.key')} private."
            )
    elif remove:
        vedette.remove_sites(sites, state)
        print_line(f"Removed {', '.join(sites)}.")
    else:
        for path in vedette.enroll(sites, state, address, renew=renew, days=days).values():
            print_line(f"Wrote {path}")
        print_line("Send each site its invite over a secure channel.")


@add_setting_options(excluded=_SIMULATION_OPTIONS | _SITE_FILE_OPTIONS)
def run_serve_command(
    state: Annotated[Path, Option(metavar="DIR", help="The state directory of `vedette enroll`.")],
    output: OutputDirectoryOption,
    resume: ResumeOption = False,
    quorum: Annotated[
        int | None,
        Option(metavar="N", help="The minimum number of sites in a round. Default: a majority."),
    ] = None,
    deadline: Annotated[
        float, Option(metavar="SECONDS", help="The timeout for a site's reply.")
    ] = 60,
    wait: Annotated[
        float,
        Option(metavar="SECONDS", help="The timeout for more sites, once a quorum has connected."),
    ] = 120,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="The address to bind. Default: the enrolled port."),
    ] = None,
    schedule: Annotated[
        str | None,
        Option(
            metavar="WHEN",
            help="Keep running, and retrain hourly, daily, weekly, monthly or by a cron "
            "expression in UTC.",
            rich_help_panel=_STANDING_PANEL,
        ),
    ] = None,
    metrics: _MetricsOption = None,
    **options: Any,
) -> None:
    """Coordinate a run whose sites are on other machines.

    Example: vedette serve --state fed -o run --label type
    """
    options |= {"quorum": quorum, "deadline": deadline, "wait": wait, "listen": listen}
    if schedule is not None:  # It always resumes.
        _exit_on_sigterm()
        vedette.serve_cycles(state, output, schedule, metrics=metrics, **options)
    _reject_options("requires --schedule", metrics=metrics)
    run = vedette.serve(state, output, resume=resume, **options)
    print_run_summary(run.metrics, output)


def run_join_command(
    invite: Annotated[Path, Argument(metavar="INVITE", help="An invite from `vedette enroll`.")],
    data: Annotated[list[Path], Argument(metavar="DATA", help="This site's files or directories.")],
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="DIR", help="The output directory. Default: vedette-SITE."
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would be sent, without connecting.")
    ] = False,
    config: Annotated[
        Path | None, Option(metavar="FILE.toml", help="The run's settings, for --dry-run.")
    ] = None,
    keep_sent: Annotated[
        bool, Option("--keep-sent", help="Save every message sent, in DIR/sent.")
    ] = False,
    key: Annotated[Path | None, Option(metavar="FILE", help="The site's private key.")] = None,
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Override the invite's coordinator address.")
    ] = None,
    wait: Annotated[
        float | None,
        Option(
            metavar="SECONDS", help="The timeout for connecting to the coordinator. Default: 3600."
        ),
    ] = None,
    standing: Annotated[
        bool,
        Option(
            "--standing",
            help="Keep running, and take part in every cycle of `serve --schedule`.",
            rich_help_panel=_STANDING_PANEL,
        ),
    ] = False,
    window: Annotated[
        str | None,
        Option(
            metavar="DURATION",
            help="Read only this duration of the latest logs or files. Default for logs: 7d.",
            rich_help_panel=_STANDING_PANEL,
        ),
    ] = None,
    metrics: _MetricsOption = None,
    labels: LabelFileOption = None,
    polygons: Annotated[
        Path | None, Option(metavar="FILE", help="GeoJSON polygons that label the site's scenes.")
    ] = None,
    backbone: Annotated[
        Path | None, Option(metavar="PATH", help="A local copy of the run's image backbone.")
    ] = None,
    home_net: Annotated[
        list[str] | None, Option(metavar="CIDR,...", help="The site's monitored network.")
    ] = None,
    previous_run: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="An earlier output directory, for its domains' ages and its ranking.",
        ),
    ] = None,
    verdicts: Annotated[
        str | None,
        Option(metavar="STORE,...", help="The site's incident stores, to learn from verdicts."),
    ] = None,
    device: Annotated[
        str | None,
        Option(metavar="auto|cpu|cuda", help="The training device. Default: auto, the CPU."),
    ] = None,
    label: Annotated[
        str | None, _create_policy_option(metavar="COL", help="The only permitted label column.")
    ] = None,
    group_column: Annotated[
        str | None,
        _create_policy_option(
            metavar="COL", help="Permit grouping by this column, despite addresses or rare values."
        ),
    ] = None,
    ignore: Annotated[
        str | None, _create_policy_option(metavar="COL,...", help="Columns that no run may use.")
    ] = None,
    min_rows: Annotated[
        int | None,
        _create_policy_option(metavar="N", help="The minimum row count to join. Default: 50."),
    ] = None,
    privacy_epsilon: Annotated[
        float | None, _create_policy_option(metavar="E", help="The limit on ε across all runs.")
    ] = None,
    privacy_delta: Annotated[
        float | None, _create_policy_option(metavar="D", help="The limit on δ. Default: 1e-6.")
    ] = None,
    privacy_ledger: Annotated[
        Path | None,
        _create_policy_option(metavar="FILE", help="A separate ledger of ε, for unrelated data."),
    ] = None,
    secure_aggregation: Annotated[
        bool, _create_policy_option("--secure-aggregation", help="Require secure aggregation.")
    ] = False,
    no_prevalence: Annotated[
        bool,
        _create_policy_option("--no-prevalence", help="Do not count domains with other sites."),
    ] = False,
    peers: Annotated[
        Path | None,
        _create_policy_option(
            metavar="DIR", help="Exchange keys only with the sites whose SITE.request is in DIR."
        ),
    ] = None,
) -> None:
    """Participate in a run as one site. The only connection is outbound.

    Example: vedette join east.invite logs/ -o mine
    """
    policy: dict[str, Any] = {
        "labels": labels,
        "polygons": polygons,
        "backbone": backbone,
        "home_net": home_net,
        "device": device,
        "label": label,
        "group_column": group_column,
        "ignore": ignore,
        "min_rows": min_rows,
        "privacy_epsilon": privacy_epsilon,
        "privacy_delta": privacy_delta,
        "privacy_ledger": privacy_ledger,
        "secure_aggregation": secure_aggregation,
        "previous_run": previous_run,
        "verdicts": verdicts,
        "prevalence": not no_prevalence,
        "peers": peers,
    }
    if standing:
        _reject_options("does not apply with --standing", dry_run=dry_run or None, wait=wait)
    else:
        _reject_options("requires --standing", window=window, metrics=metrics)
    if dry_run:
        _print_dry_run(vedette.rehearse(invite, data, config=config, **policy))
        return
    if config:
        raise InputError(
            "--config requires --dry-run. A run's settings come from `vedette serve`.",
            ErrorCode.CONFLICTING_OPTIONS,
        )
    options: dict[str, Any] = {**policy, "key": key, "address": address, "keep_sent": keep_sent}
    if standing:
        _exit_on_sigterm()
        vedette.join_cycles(invite, data, output, window=window, metrics=metrics, **options)
    if wait is not None:
        options["wait"] = wait
    result = vedette.join(invite, data, output, **options)
    if result.gain:
        print_line(result.gain.describe())
    print_line(
        f"Wrote {result.global_model_path}, and this site's personalized model "
        f"{result.personalized_model_path}."
    )
    print_line(f"This site's gain, and what left it: {result.report_path}")


def _reject_options(problem: str, **values: object) -> None:
    """Raise for the first of `values` that is not None."""
    for name, value in values.items():
        if value is not None:
            raise InputError(f"{format_flag(name)} {problem}.", ErrorCode.CONFLICTING_OPTIONS)


def _exit_on_sigterm() -> None:
    """Exit with status 0, as a service manager expects. An interrupted cycle resumes later."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())


def _print_dry_run(entries: list[JsonObject]) -> None:
    """Summarize the non-empty replies of a dry run, by request."""
    replies_by_request = defaultdict(list)
    for entry in entries:
        if entry.get("facts") or entry.get("arrays"):
            replies_by_request[entry["request"]].append(entry)
    rows = []
    for request, replies in replies_by_request.items():
        arrays = [f"{name}: {layout}" for name, layout in replies[0]["arrays"].items()]
        byte_count = sum(reply["bytes"] for reply in replies)
        rows.append([request, format_list(arrays, _MAX_LISTED_ARRAYS), len(replies), byte_count])
    print_table(["reply to", "arrays", "messages", "bytes"], rows, text_column_count=2)
    print_line("All the metadata in those messages:")
    for request, replies in replies_by_request.items():
        for text in dict.fromkeys(
            json.dumps(reply["facts"]) for reply in replies if reply["facts"]
        ):
            print_line(f"  {request}: {text}")
    print_line("Nothing was sent. A real run repeats the training messages in every round.")
