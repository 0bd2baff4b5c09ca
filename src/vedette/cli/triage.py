"""The incidents and verdict commands."""

import csv
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from typer import Argument, Option

import vedette
from vedette.cli import incident_list
from vedette.cli.display import JsonObject, escape_control_characters, print_json, print_line
from vedette.cli.options import JsonOption
from vedette.errors import ErrorCode, InputError
from vedette.progress import format_count, logger

_TERMINAL_INCIDENT_COUNT = 100
_CSV_COLUMNS = (
    *("id", "type", "source", "destination", "domain", "port", "direction", "severity", "score"),
    *("first_seen", "last_seen", "event_count", "reasons", "technique", "state", "is_open"),
    "model_id",
)

StoreArgument = Annotated[
    Path, Argument(metavar="STORE", help="The file that `hunt` or `watch` wrote with --store.")
]


def run_incidents_command(
    store: StoreArgument,
    incident_id: Annotated[
        int | None, Argument(metavar="[ID]", help="Show this incident with its evidence.")
    ] = None,
    search: Annotated[
        str, Option(metavar="TEXT", help="An address, a CIDR block, or part of a domain.")
    ] = "",
    host: Annotated[str | None, Option(metavar="ADDRESS", help="Only this local host.")] = None,
    types: Annotated[str, Option("--type", metavar="TYPE,...", help="Only these types.")] = "",
    severity: Annotated[
        str | None,
        Option("--severity", metavar="SEVERITY", help="At least low, medium, high or critical."),
    ] = None,
    since: Annotated[
        str | None, Option(metavar="TIME", help="An ISO 8601 time, or a duration such as 24h.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="The end of the range.")] = None,
    states: Annotated[
        str,
        Option(
            "--state",
            metavar="STATE,...",
            help="Any of untriaged, malicious, benign and suppressed, or all.",
        ),
    ] = "untriaged,malicious",
    include_findings: Annotated[
        bool, Option("--all", help="Also list the stored findings below the alert threshold.")
    ] = False,
    limit: Annotated[
        int | None, Option(metavar="N", help="Default: 100, and no limit for JSON or CSV.")
    ] = None,
    suppressions: Annotated[
        bool, Option("--suppressions", help="List the active rules, and what each one hides.")
    ] = False,
    health: Annotated[bool, Option("--health", help="Show the health of each sensor.")] = False,
    as_json: JsonOption = False,
    as_csv: Annotated[
        bool, Option("--csv", help="Print the incidents or evidence as CSV.")
    ] = False,
) -> None:
    """List a store's incidents by host, highest risk first, or show one with its evidence.

    Example: vedette incidents triage.db --severity high --since 24h
    """
    views = {"--suppressions": suppressions, "--health": health}
    _check_exclusive(views | {"ID": incident_id is not None})
    _check_exclusive(views | {"--csv": as_csv})
    _check_exclusive({"--json": as_json, "--csv": as_csv})
    if suppressions:
        rules = vedette.list_suppressions(store)
        if as_json:
            print_json({"suppressions": [item.to_json() for item in rules]})
        else:
            incident_list.print_suppressions(rules)
    elif health:
        sensors = vedette.list_sensors(store)
        if as_json:
            print_json({"sensors": list(map(asdict, sensors))})
        else:
            incident_list.print_sensors(sensors)
    elif incident_id is not None:
        detail = vedette.get_incident(store, incident_id)
        if as_json:
            print_json(detail.to_json())
        elif as_csv:
            columns = dict.fromkeys(name for event in detail.evidence for name in event)
            _print_csv(list(columns), detail.evidence)
        else:
            incident_list.print_incident_detail(detail)
    else:
        if limit is None and not (as_json or as_csv):
            limit = _TERMINAL_INCIDENT_COUNT
        ranking = vedette.list_incidents(
            store,
            search=search,
            host=host,
            types=_split_list(types),
            min_severity=severity,
            since=since,
            until=until,
            states=() if states == "all" else cast(Any, _split_list(states)),
            include_findings=include_findings,
            limit=limit,
        )
        if as_json:
            print_json(ranking.to_json())
        elif as_csv:
            _print_csv(_CSV_COLUMNS, [stored.to_json() for stored in ranking.incidents])
        else:
            incident_list.print_stored_ranking(ranking.hosts, ranking.incidents)
        if ranking.total_count > len(ranking.incidents):
            logger.warning(
                f"Showing {len(ranking.incidents):,} of {ranking.total_count:,} incidents. "
                "For more, specify --limit."
            )


def run_verdict_command(
    store: StoreArgument,
    incident_id: Annotated[int, Argument(metavar="ID", help="From `vedette incidents STORE`.")],
    action: Annotated[
        Literal["benign", "malicious", "undo"],
        Argument(metavar="benign|malicious|undo", help="`undo` reverts the latest verdict."),
    ],
    scope: Annotated[
        Literal["exact", "any-source", "any-destination"],
        Option("--scope", metavar="SCOPE", help="Widen `benign`: any-source or any-destination."),
    ] = "exact",
    expires: Annotated[
        str | None, Option(metavar="TIME", help="Such as 12h, 30d or 2030-06-30. Default: never.")
    ] = None,
    note: Annotated[str, Option(metavar="TEXT", help="Why, for the next analyst.")] = "",
    share: Annotated[
        bool,
        Option(
            "--share", help="With `malicious`, send the attacker's name or address to all sites."
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Label an incident. `benign` silences its type, source and destination, and nothing else.

    Example: vedette verdict triage.db 1958834880814653 benign --note "nightly backup"
    """
    from vedette.traffic.triage.indicators import create_indicator

    if action == "undo":
        options = {"--scope": scope != "exact", "--expires": bool(expires), "--note": bool(note)}
        _check_exclusive({"undo": True, "--share": share} | options)
    previous_values = _list_indicator_values(store)
    if action == "undo":
        verdict = vedette.undo_verdict(store, incident_id)
    else:
        verdict = vedette.record_verdict(
            store, incident_id, action, scope=scope, expires=expires, note=note, share=share
        )
    for value in sorted(previous_values - _list_indicator_values(store)):
        logger.warning(
            f"{value} is no longer shared. It stays in the sites' models until the next run or "
            "cycle that starts after now, and in any earlier model that a rollback restores."
        )
    if as_json:
        print_json(verdict.to_json())
        return
    if action == "undo":
        _print_state_after_undo(store, verdict.incident_id, verdict.label)
        return
    print_line(f"Incident {incident_id}: {incident_list.format_verdict(verdict)}")
    if share:
        indicator = create_indicator(vedette.get_incident(store, incident_id).stored.incident)
        print_line(f"A run with --verdicts {store} will share {indicator.value} with all sites.")
    for suppression in vedette.list_suppressions(store):
        if suppression.verdict == verdict:
            print_line(f"It hides {format_count(suppression.incident_count, 'stored incident')}.")


def _list_indicator_values(store: Path) -> set[str]:
    from vedette.traffic.triage.indicators import list_shared_indicators
    from vedette.traffic.triage.store import open_store

    with open_store(store) as connection:
        return {indicator.value for indicator in list_shared_indicators(connection)}


def _print_state_after_undo(store: Path, incident_id: int, undone_label: str) -> None:
    detail = vedette.get_incident(store, incident_id)
    stored = detail.stored
    print_line(f"Incident {incident_id}: {stored.state}. Its {undone_label} verdict is undone.")
    for verdict in detail.verdicts:
        if verdict.id == stored.verdict_id:
            print_line(
                f"In effect, from incident {verdict.incident_id}: "
                + incident_list.format_verdict(verdict)
            )
    if stored.state == "suppressed" and stored.verdict_id is None:
        print_line(f"In effect: the rule {stored.allow_rule}")


def _check_exclusive(flags: dict[str, bool]) -> None:
    if len(names := [name for name, is_set in flags.items() if is_set]) > 1:
        raise InputError(
            f"{names[0]} and {names[1]} cannot be combined. Remove one.",
            ErrorCode.CONFLICTING_OPTIONS,
        )


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _print_csv(columns: Sequence[str], rows: Sequence[JsonObject]) -> None:
    # Text is always quoted, since some spreadsheets also split at semicolons.
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
    print(",".join(columns))
    writer.writerows([_format_csv_cell(row.get(name)) for name in columns] for row in rows)


def _format_csv_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, list):
        value = "; ".join(map(str, value))
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
