"""Assigns each store of `--verdicts` to its site."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vedette.errors import ErrorCode, InputError
from vedette.traffic.triage.queries import list_sensors
from vedette.traffic.triage.store import open_store


def check_stores(store_paths: Sequence[str]) -> None:
    """Report a wrong path before any log is read."""
    for path in store_paths:
        with open_store(path):
            pass


def assign_stores(
    store_paths: Sequence[str], sources_by_site: Mapping[str, Sequence[object]]
) -> dict[str, list[Path]]:
    """Match by the store's name, else by the logs that it was written from, else by position."""
    site_names = list(sources_by_site)
    paths_by_site: dict[str, list[Path]] = {name: [] for name in site_names}
    for index, path in enumerate(map(Path, store_paths)):
        with open_store(path) as store:
            recorded = {Path(sensor.source).absolute() for sensor in list_sensors(store)}
        matches_by_rule = (
            site_names,
            [name for name in site_names if name == path.stem],
            [
                name
                for name, sources in sources_by_site.items()
                if recorded & {Path(str(source)).absolute() for source in sources}
            ],
            [name for name in site_names if name == path.parent.name],
            site_names[index : index + 1] if len(store_paths) == len(site_names) else [],
        )
        if not (names := next((names for names in matches_by_rule if len(names) == 1), None)):
            raise InputError(
                f"--verdicts {path}: belongs to no single site. Name it after one, such as "
                f"{site_names[0]}.db, or specify one store for each site, in order.",
                ErrorCode.INVALID_OPTION,
            )
        paths_by_site[names[0]].append(path)
    return paths_by_site
