"""`CycleStore`: the output directory of a standing coordinator or site.

history.json        the `History`
status.json         what the running process last knew of the other ends
model.vedette       a copy of the current cycle's global model
sites/SITE.vedette  at a site, a copy of its own model
cycles/ID/          the output directory of one run
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vedette.errors import CorruptFileError, ErrorCode, InputError
from vedette.federation.standing.history import History
from vedette.io.documents import parse_document, read_document_bytes
from vedette.io.files import translate_write_errors, write_atomically
from vedette.storage.lineage import MODEL_ID_PATTERN
from vedette.storage.model_file import ModelFile

HISTORY_FILE = "history.json"
STATUS_FILE = "status.json"
_FORMAT_VERSION = 1
_MAX_FILE_BYTES = 16 << 20
_LOCK_TIMEOUT_SECONDS = 2
"""`vedette status` holds the service's lock for an instant, to test it."""


class CycleStore:
    """Commands edit the history while the service runs, so every edit holds a lock."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._history_path = directory / HISTORY_FILE
        self._saved_status: dict[str, Any] | None = None

    @contextmanager
    def lock_for_service(self, site_name: str | None) -> Iterator[None]:
        """Create or reopen the directory for the one process that runs its cycles."""
        directory = self.directory
        is_new = not self._history_path.exists()
        if is_new and (directory.is_file() or any(directory.glob("[!.]*"))):
            raise InputError(
                f"{directory}: is not empty, and is not the directory of a standing federation. "
                "Set a different --output.",
                ErrorCode.OUTPUT_EXISTS,
            )
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(directory / ".lock").acquire(_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise InputError(
                f"{directory}: is in use by another process. Stop it, or set a different --output.",
                ErrorCode.RESOURCE_BUSY,
            ) from None
        with lock:
            if not self._history_path.exists():
                self._write_document(HISTORY_FILE, History(site_name=site_name).model_dump())
            with self.edit_history() as history:  # This also completes an interrupted edit.
                if history.site_name != site_name:
                    owner = f"site {history.site_name!r}" if history.site_name else "a coordinator"
                    raise InputError(
                        f"{directory}: belongs to {owner}. Set a different --output.",
                        ErrorCode.OUTPUT_EXISTS,
                    )
                for path in [*directory.glob(".*.partial"), *directory.glob("sites/.*.partial")]:
                    path.unlink()
            yield

    def get_cycle_directory(self, cycle_id: str) -> Path:
        return self.directory / "cycles" / cycle_id

    def get_model_path(self, cycle_id: str | None, site_name: str | None = None) -> Path:
        """Return the global model, or the own one of `site_name`. No `cycle_id` is the current."""
        directory = self.get_cycle_directory(cycle_id) if cycle_id else self.directory
        return directory / (f"sites/{site_name}.vedette" if site_name else "model.vedette")

    def load_history(self) -> History:
        if not self._history_path.exists():
            raise InputError(
                f"{self.directory}: has no {HISTORY_FILE}. Specify the --output directory of "
                "`vedette serve --schedule` or `vedette join --standing`.",
                ErrorCode.FILE_NOT_FOUND,
            )
        with self._read_document(HISTORY_FILE) as document:
            return History.model_validate(document)

    @contextmanager
    def edit_history(self) -> Iterator[History]:
        """Yield the history. Afterward, deploy its current model, save it and delete old cycles."""
        self.load_history()  # Fail before the lock creates a file in another directory.
        with translate_write_errors(self._history_path):
            lock = FileLock(self.directory / ".history.lock").acquire()
        with lock:
            history = self.load_history()
            for cycle in history.cycles:  # An operator may have deleted its directory.
                if cycle.has_model and not self.get_model_path(cycle.id).exists():
                    cycle.has_model, cycle.trained_id = False, None
            yield history
            history.remove_old_cycles()
            self._deploy_models(history)  # First, so that an unreadable model changes nothing.
            self._write_document(HISTORY_FILE, history.model_dump())
            for path in self.directory.glob("cycles/*"):
                if re.fullmatch(MODEL_ID_PATTERN, path.name) and not history.find_cycle(path.name):
                    shutil.rmtree(path, ignore_errors=True)

    def load_status(self) -> dict[str, Any]:
        if not (self.directory / STATUS_FILE).exists():
            return {}
        with self._read_document(STATUS_FILE) as document:
            return document

    def save_status(self, status: dict[str, Any]) -> None:
        if status != self._saved_status:
            self._write_document(STATUS_FILE, status)
            self._saved_status = status

    def _deploy_models(self, history: History) -> None:
        """Replace only a file that differs, because `watch` reloads it on any change."""
        current = history.find_cycle(history.current_id)
        if not (current and current.has_model):
            return
        contents = {}
        for site_name in dict.fromkeys([history.site_name, None]):
            source = self.get_model_path(current.id, site_name)
            target = self.get_model_path(None, site_name)
            content = source.read_bytes()
            if not target.exists() or target.read_bytes() != content:
                ModelFile.load(source)
                contents[target] = content
        for target, content in contents.items():
            write_atomically(target, content)

    @contextmanager
    def _read_document(self, filename: str) -> Iterator[dict[str, Any]]:
        """Yield the document. A `ValueError` in the block also means that it is corrupt."""
        path = self.directory / filename
        content = read_document_bytes(path, _MAX_FILE_BYTES)
        try:
            document = dict(parse_document(json.loads, content))
            if (version := document.pop("format")) <= _FORMAT_VERSION:
                yield document
                return
        except ValueError, KeyError, TypeError:
            raise CorruptFileError(
                f"{path}: is truncated or corrupt. Restore it from a backup, or start again with "
                "a different --output."
            ) from None
        raise InputError(
            f"{path}: has format version {version}, but this release reads versions up to "
            f"{_FORMAT_VERSION}. Upgrade Vedette.",
            ErrorCode.NEWER_FORMAT,
        )

    def _write_document(self, filename: str, document: dict[str, Any]) -> None:
        text = json.dumps({"format": _FORMAT_VERSION} | document, indent=2) + "\n"
        write_atomically(self.directory / filename, text.encode())
