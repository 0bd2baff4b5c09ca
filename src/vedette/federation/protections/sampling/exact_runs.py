"""Keeps the difference of two runs' secure sums from showing the single rows of a known site."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from vedette.errors import VedetteError
from vedette.federation.protections.secure.primitives import MIN_GROUP_SIZE
from vedette.io.files import write_atomically
from vedette.progress import format_names

EXACT_RUNS_FILE = "exact-runs.json"
_RUNS_ADAPTER = TypeAdapter(list[Mapping[str, int]])


def register_exact_run(state_directory: Path, row_counts: Mapping[str, int]) -> str | None:
    """Store a run's row counts by site, or else return why the run must not sum single rows.

    Its difference from each stored run must be empty, or be itself a sum of enough sites.
    """
    path = state_directory / EXACT_RUNS_FILE
    try:
        runs = _RUNS_ADAPTER.validate_json(path.read_bytes()) if path.exists() else []
        for run in runs:
            if 0 < len(changed_names := _list_changed_sites(run, row_counts)) < MIN_GROUP_SIZE:
                return (
                    f"Since an earlier run, only {format_names(changed_names)} joined, left or "
                    "changed in size, so comparing the two runs could show those rows."
                )
        if row_counts not in runs:
            write_atomically(path, _RUNS_ADAPTER.dump_json([*runs, row_counts]))
    except ValidationError:
        return f"{EXACT_RUNS_FILE} in --state is corrupt. Restore it, or delete it to start over."
    except OSError, VedetteError:
        return f"{EXACT_RUNS_FILE} in --state cannot be updated. Check permissions and free space."
    return None


def _list_changed_sites(first: Mapping[str, int], second: Mapping[str, int]) -> list[str]:
    """A count of 0 is one that secure aggregation hid, so no change can be traced to that site."""
    pairs = ((name, {first.get(name), second.get(name)}) for name in first.keys() | second.keys())
    return sorted(name for name, counts in pairs if None in counts or len(counts - {0}) > 1)
