"""Selects the recent part of a log archive: first its files, and then their records."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vedette.io.files import translate_write_errors
from vedette.traffic.logs.discovery import walk_candidate_files
from vedette.traffic.logs.event_time import compute_event_times
from vedette.traffic.logs.reader import open_flows


def select_recent_logs(
    sources: Sequence[Path], window_seconds: float, now: float
) -> tuple[list[Path], float]:
    """Return the sources that have a flow in the window, and the window's start in log time.

    The window ends at the latest flow before `now`, so that a sensor's slow clock loses nothing.
    """
    end_times = {source: _find_last_flow_time(source, now) for source in sources}
    start_time = max(end_times.values(), default=now) - window_seconds
    return [source for source in sources if end_times[source] >= start_time], start_time


def link_recent_files(sources: Sequence[Path], start_time: float, directory: Path) -> list[Path]:
    """Return the part of each source that was modified since `start_time`, if there is any.

    An older file has no recent record, so it need not be opened. A newer one can have old ones.
    `directory` is replaced, and gets a subdirectory for each source that is a directory.
    """
    shutil.rmtree(directory, ignore_errors=True)
    recent_sources = []
    for index, source in enumerate(sources):
        if not source.is_dir():
            recent_sources += [source] if _is_modified_since(source, start_time) else []
            continue
        root = directory / str(index) / source.name
        paths = [
            path for path in walk_candidate_files(source) if _is_modified_since(path, start_time)
        ]
        for path in paths:
            link = root / path.relative_to(source)
            with translate_write_errors(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.absolute())
        recent_sources += [root] if paths else []
    return recent_sources


def _find_last_flow_time(source: Path, max_time: float) -> float:
    batch_times = map(compute_event_times, open_flows(source).iter_batches())
    return max(float(times[times <= max_time].max(initial=0)) for times in batch_times)


def _is_modified_since(path: Path, start_time: float) -> bool:
    with suppress(FileNotFoundError):  # The sensor has just rotated it.
        return path.stat().st_mtime >= start_time
    return False
