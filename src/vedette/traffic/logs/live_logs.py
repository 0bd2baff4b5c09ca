"""The growing logs of a file or directory source, read in turn so that none runs ahead."""

import math
import re
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from vedette.errors import ErrorCode, InputError
from vedette.io.streams import DecompressedStream, open_binary_input
from vedette.progress import logger
from vedette.traffic.logs.discovery import (
    describe_unread_log,
    identify_log,
    read_decompressed_prefix,
    walk_candidate_files,
)
from vedette.traffic.logs.event_time import compute_event_times
from vedette.traffic.logs.nfcapd import CollectorTailer, is_collector_directory
from vedette.traffic.logs.protocols import LOG_TYPES
from vedette.traffic.logs.registry import detect_binary_format, detect_parser_name
from vedette.traffic.logs.schema import LogFormat
from vedette.traffic.logs.sensor_decoder import (
    CONN,
    OPEN_CONN,
    OPEN_CONN_PATHS,
    RecordBatch,
    SensorDecoder,
)
from vedette.traffic.logs.tail import (
    FilePosition,
    FileTailer,
    TailEvent,
    is_missing_file_error,
    list_thread_files,
)

SCAN_INTERVAL_SECONDS = 1.0
"""Between listings of the directory, which find new logs."""

_EVE_NAME = "eve.json"
_COLLECTOR_NAME = "nfcapd"
_ZEEK_CURRENT_NAME = "current"
_ARCHIVING_TIMEOUT_SECONDS = 300
_ZEEK_NAME_PREFIXES = ("", "json_streaming_")
# Suricata expands a time format in the file name, and then inserts the number of the thread.
_DATED_EVE_PATTERN = re.compile(r"eve[._-]\d{4}[\d.:_TZ+-]*?(\.\d{1,3})?\.json")
_THREAD_EVE_PATTERN = re.compile(r"eve\.\d{1,3}\.json")


def find_main_log(source_path: Path) -> Path | None:
    """Return the flow log to follow, which need not exist, or None if the source cannot grow.

    A compressed or binary file cannot grow, and neither can a directory of archives.
    """
    if source_path.is_dir():
        return _find_main_log_in_directory(source_path)
    if not source_path.parent.is_dir():
        raise InputError(
            f"{source_path}: its directory does not exist. Check the path.",
            ErrorCode.FILE_NOT_FOUND,
        )
    if is_awaiting_logs(source_path):
        return None
    with _ignore_rotated_file(), open_binary_input(source_path) as stream:
        if isinstance(stream, DecompressedStream) or detect_binary_format(stream.read(4)):
            return None
    return source_path


def _find_main_log_in_directory(directory: Path) -> Path | None:
    names = {path.name for path in directory.glob("*") if path.is_file()}
    for name in ("conn.log", _EVE_NAME):
        if name in names:
            return directory / name
    if any(map(_DATED_EVE_PATTERN.fullmatch, names)) or any(
        map(_THREAD_EVE_PATTERN.fullmatch, names)
    ):
        return directory / _EVE_NAME
    for prefix in _ZEEK_NAME_PREFIXES:
        if f"{prefix}conn.log" in names or (
            not names.isdisjoint(_list_zeek_file_names(prefix))
            and not _has_flow_archives(directory)
        ):
            return directory / f"{prefix}conn.log"
    return directory / _COLLECTOR_NAME if is_collector_directory(directory) else None


def is_awaiting_logs(source_path: Path) -> bool:
    """Return True for a directory to which the sensor has not written a log yet."""
    is_zeek_current = source_path.name == _ZEEK_CURRENT_NAME
    if not source_path.is_dir():  # `current` is a link, which dangles while Zeek is stopped.
        return is_zeek_current and source_path.is_symlink() and not source_path.exists()
    for path in walk_candidate_files(source_path):
        with _ignore_rotated_file():
            if (is_zeek_current and _is_being_archived(path)) or _has_only_alerts(path):
                continue
            kind = identify_log(path, read_decompressed_prefix(path))
            if kind or describe_unread_log(path, LOG_TYPES.values()):
                return False
    return True


def _has_flow_archives(directory: Path) -> bool:
    """Return True if following only the protocol logs in `directory` would omit its flows."""
    for path in walk_candidate_files(directory):
        with _ignore_rotated_file():
            if _is_being_archived(path):
                continue
            kind = identify_log(path, read_decompressed_prefix(path))
            # Vedette's own alerts are EVE too.
            if kind and kind.log_name == CONN and kind.log_format != "suricata":
                return True
    return False


def _is_being_archived(path: Path) -> bool:
    """Return True for a Zeek log that was just rotated, and is not compressed yet."""
    is_rotated = re.fullmatch(r"\w+([.-]|__)\d[\w.:=-]*\.log|\w+\.log\.\d+", path.name)
    return bool(is_rotated) and time.time() - path.stat().st_mtime < _ARCHIVING_TIMEOUT_SECONDS


def _has_only_alerts(path: Path) -> bool:
    """Return True if `path` is empty, or starts with an alert that Vedette wrote."""
    first_line = read_decompressed_prefix(path).partition(b"\n")[0]
    return not path.stat().st_size or b'"vedette_kind"' in first_line


@contextmanager
def _ignore_rotated_file() -> Iterator[None]:
    """Skip the rest of the block if a file was renamed or deleted since it was listed."""
    try:
        yield
    except (FileNotFoundError, InputError) as error:
        if not is_missing_file_error(error):
            raise


def _list_zeek_file_names(prefix: str) -> dict[str, str]:
    """Return the log name for each file name that Zeek writes."""
    log_names = {CONN: CONN} | dict.fromkeys(OPEN_CONN_PATHS, OPEN_CONN)
    for log_type in LOG_TYPES.values():
        log_names |= dict.fromkeys(log_type.zeek.paths, log_type.name)
    return {f"{prefix}{zeek_path}.log": log_name for zeek_path, log_name in log_names.items()}


class _LiveLog:
    def __init__(
        self, path: Path, tailer: FileTailer | CollectorTailer, decoder: SensorDecoder
    ) -> None:
        self.tailer = tailer
        self.decoder = decoder
        self.is_idle = False
        self.has_backlog = True
        self.event_time = -math.inf
        """Of the last block, by its median, because any one record can be late or wrong."""

        self._name = str(path)
        self._tail_events = iter(tailer)
        self.position = self._export_position()

    def read_block(self) -> list[RecordBatch]:
        event = next(self._tail_events)
        self.is_idle = event is TailEvent.IDLE
        self.has_backlog = not self.is_idle and (
            self.tailer.has_backlog or not isinstance(event, bytes)
        )
        batches = []
        if isinstance(event, bytes):
            batches = self.decoder.feed_bytes(event, self._name)
        elif event is TailEvent.END_OF_FILE:
            batches = self.decoder.feed_bytes(b"", self._name, is_final=True)
        elif event is TailEvent.FILE_LOST:
            self.decoder.discard_partial_line()
        else:
            return []
        if batches:
            rows = max((batch.rows for batch in batches), key=len)
            self.event_time = float(np.median(compute_event_times(rows)))
        self.position = self._export_position()
        return batches

    def _export_position(self) -> dict[str, Any]:
        return {"place": self.tailer.stored_position, "decoder": self.decoder.state}


class LiveLogSet:
    """The main log of a source, and the logs that its sensor writes beside it."""

    def __init__(
        self,
        source_path: Path,
        main_path: Path,
        position: Mapping[str, Any],
        malformed_counts: Counter[str],
    ) -> None:
        """`position` is an earlier value of the `position` property, or empty."""
        self._main_path = main_path
        self._is_directory = source_path != main_path
        self._malformed_counts = malformed_counts
        self._next_scan_time = 0.0
        self._has_reported_eve = False
        self._zeek_log_names: dict[str, str] = {}
        if self._is_directory and main_path.suffix == ".log":
            self._zeek_log_names = _list_zeek_file_names(main_path.name.removesuffix("conn.log"))
        # Archives that are older than this are not read. Dated files are not archives.
        is_dated = self._is_directory and main_path.name == _EVE_NAME and not main_path.exists()
        self._start_time_ns: int = position.get("started", time.time_ns())
        if is_dated and not position and self._list_dated_names():
            self._start_time_ns = 0
        if not self._is_directory and main_path.is_file():
            with _ignore_rotated_file():
                _check_log_format(main_path)
        self._logs = {main_path.name: self._open_log(main_path.name, position)}
        for name, log_position in position.get("logs", {}).items():
            self._logs[name] = self._open_log(name, log_position)

    @property
    def position(self) -> dict[str, Any]:
        """The position in the main log, with those of the others by file name under "logs"."""
        positions = {name: log.position for name, log in self._logs.items()}
        main_position = positions.pop(self._main_path.name)
        return main_position | {"logs": positions, "started": self._start_time_ns}

    @property
    def log_format(self) -> LogFormat | None:
        return next(filter(None, (log.decoder.log_format for log in self._logs.values())), None)

    @property
    def lag_bytes(self) -> int:
        return sum(log.tailer.lag_bytes for log in self._logs.values())

    @property
    def is_idle(self) -> bool:
        return all(log.is_idle for log in self._logs.values())

    @property
    def read_time(self) -> float:
        """The event time up to which every log has been read."""
        times = (log.event_time for log in self._logs.values() if log.has_backlog)
        return min(times, default=math.inf)

    def read_blocks(self, force_scan: bool = False) -> list[RecordBatch]:
        """Read a block of each log, earliest first, up to the first log that has a backlog."""
        if is_scan_due := force_scan or time.monotonic() >= self._next_scan_time:
            self._next_scan_time = time.monotonic() + SCAN_INTERVAL_SECONDS
            for name in self._list_companion_names():
                if name not in self._logs:
                    self._logs[name] = self._open_log(name, {})
            self._report_unfollowed_eve()
        batches = []
        for log in sorted(self._logs.values(), key=lambda log: log.event_time):
            if is_scan_due or not log.is_idle or log.tailer.is_polling_cheap:
                batches += log.read_block()
            if log.has_backlog:
                break
        return batches

    def _report_unfollowed_eve(self) -> None:
        """Warn once about EVE files beside Zeek's logs, which describe the same connections."""
        if self._has_reported_eve or not self._zeek_log_names:
            return
        for path in sorted(self._main_path.parent.glob("eve*.json")):
            with suppress(InputError, OSError):
                if not _has_only_alerts(path):
                    self._has_reported_eve = True
                    logger.warning(
                        f"{path}: is not followed, because Zeek's logs beside it would be counted "
                        "twice. To follow it, run another `vedette watch` on that file."
                    )
                    return

    def _open_log(self, name: str, position: Mapping[str, Any]) -> _LiveLog:
        path = self._main_path.with_name(name)
        stored_position = position["place"] if position else None
        tailer: FileTailer | CollectorTailer
        if self._is_directory and name == _COLLECTOR_NAME:
            tailer = CollectorTailer(path.parent, stored_position)
        elif stored_position:
            tailer = FileTailer(path, FilePosition.from_stored(stored_position))
        else:
            tailer = FileTailer(path, FilePosition(mtime_ns=self._start_time_ns))
        log_name = self._zeek_log_names.get(name) or _list_zeek_file_names("").get(name, CONN)
        decoder_state = position["decoder"] if position else None
        decoder = SensorDecoder(self._malformed_counts, LOG_TYPES.values(), log_name, decoder_state)
        return _LiveLog(path, tailer, decoder)

    def _list_companion_names(self) -> Iterator[str]:
        directory = self._main_path.parent
        yield from (name for name in self._zeek_log_names if (directory / name).is_file())
        if isinstance(tailer := self._logs[self._main_path.name].tailer, FileTailer):
            yield from (path.name for path in list_thread_files(tailer.position, self._main_path))
        if self._is_directory and self._main_path.name == _EVE_NAME:
            yield from self._list_dated_names()

    def _list_dated_names(self) -> Collection[str]:
        """Return the name without the time of each sequence of dated EVE files."""
        names = (path.name for path in self._main_path.parent.glob("eve*.json"))
        matches = filter(None, map(_DATED_EVE_PATTERN.fullmatch, names))
        return sorted({f"eve{match[1] or ''}.json" for match in matches})


def _check_log_format(path: Path) -> None:
    """Raise UnknownLogFormatError if `path` is already known not to be a supported log."""
    if not identify_log(path, prefix := read_decompressed_prefix(path)):
        detect_parser_name(prefix, str(path), is_final=False)
