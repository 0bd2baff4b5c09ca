"""The store's SQLite file: its schema, creation, format check and errors."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from vedette.errors import ErrorCode, InputError, VedetteError
from vedette.io.files import check_regular_file, make_read_error, translate_write_errors

type Store = sqlite3.Connection
"""An open store. Rows are `sqlite3.Row`s."""

FORMAT_VERSION = 1
"""To change the schema, increment this and add the migration to storage/migrations.py."""

_APPLICATION_ID = int.from_bytes(b"VDTT")
_BUSY_TIMEOUT_SECONDS = 10.0
_OWNER_ONLY = 0o600

# Times are seconds since 1970 UTC: by the system clock if named `_at`, and else by the logs.
_SCHEMA = """
CREATE TABLE settings (
    revision INTEGER NOT NULL,
    verdict_revision INTEGER NOT NULL,
    retention_seconds REAL NOT NULL,
    max_bytes INTEGER NOT NULL
) STRICT;
INSERT INTO settings VALUES (0, 0, 90 * 86400, 1000000000);

CREATE TABLE incidents (
    id INTEGER PRIMARY KEY,
    type TEXT NOT NULL,
    state TEXT NOT NULL,
    is_alert INTEGER NOT NULL,
    is_open INTEGER NOT NULL,
    score REAL NOT NULL,
    risk REAL NOT NULL,
    severity_index INTEGER NOT NULL,
    first_seen REAL NOT NULL,
    last_seen REAL NOT NULL,
    host TEXT,
    source TEXT,
    destination TEXT,
    domain TEXT,
    source_bytes BLOB,
    destination_bytes BLOB,
    port INTEGER,
    direction TEXT NOT NULL,
    event_count INTEGER NOT NULL,
    origin TEXT NOT NULL,
    model_id TEXT NOT NULL,
    verdict_id INTEGER,
    allow_rule TEXT,
    written_at REAL NOT NULL,
    search_text TEXT NOT NULL,
    reasons TEXT NOT NULL
) STRICT;
-- It covers the queue's filters.
CREATE INDEX incidents_by_risk ON incidents (
    risk DESC, first_seen, id, state, is_alert, host, last_seen, type, severity_index, search_text,
    source_bytes, destination_bytes
);
CREATE INDEX incidents_by_host ON incidents (host);
CREATE INDEX incidents_by_source ON incidents (source);
CREATE INDEX incidents_by_identity ON incidents (coalesce(domain, destination));
CREATE INDEX incidents_by_verdict ON incidents (verdict_id) WHERE verdict_id IS NOT NULL;
CREATE INDEX incidents_by_allow_rule ON incidents (allow_rule) WHERE allow_rule IS NOT NULL;

CREATE TABLE evidence_summaries (
    incident_id INTEGER PRIMARY KEY REFERENCES incidents ON DELETE CASCADE,
    summary TEXT NOT NULL
) STRICT;

CREATE TABLE evidence (
    incident_id INTEGER NOT NULL REFERENCES incidents ON DELETE CASCADE,
    log_type TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    event TEXT NOT NULL,
    PRIMARY KEY (incident_id, log_type, sequence)
) STRICT, WITHOUT ROWID;

CREATE TABLE hosts (address TEXT PRIMARY KEY, risk REAL NOT NULL) STRICT, WITHOUT ROWID;

CREATE TABLE verdicts (
    id INTEGER PRIMARY KEY,
    incident_id INTEGER NOT NULL,
    label TEXT NOT NULL,
    status TEXT NOT NULL,
    scope TEXT NOT NULL,
    rule TEXT,
    note TEXT NOT NULL,
    created_at REAL NOT NULL,
    expires_at REAL
) STRICT;
CREATE INDEX verdicts_by_incident ON verdicts (incident_id);
CREATE INDEX verdicts_by_expiry ON verdicts (expires_at) WHERE status = 'active';

CREATE TABLE sensors (
    command TEXT NOT NULL,
    source TEXT NOT NULL,
    health TEXT NOT NULL,
    PRIMARY KEY (command, source)
) STRICT;
"""

_ERRORS_BY_SQLITE_CODE = {
    sqlite3.SQLITE_BUSY: (ErrorCode.RESOURCE_BUSY, "Retry when the other writer has finished"),
    sqlite3.SQLITE_CORRUPT: (ErrorCode.CORRUPT_FILE, "Restore it from a backup"),
    sqlite3.SQLITE_FULL: (ErrorCode.WRITE_FAILED, "Free some space"),
    sqlite3.SQLITE_IOERR: (ErrorCode.WRITE_FAILED, "Check the device"),
    **dict.fromkeys(
        (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN),
        (ErrorCode.PERMISSION_DENIED, "Check the permissions of the file and its directory"),
    ),
}


@contextmanager
def connect_database(path: Path, create: bool) -> Iterator[Store]:
    """Open the store at `path`. A file of another type is rejected, and never modified."""
    if create:
        _create_empty_file(path)
    try:
        path.stat()
    except OSError as error:
        raise make_read_error(path, error) from None
    if not path.is_file():
        raise _create_format_error(path, create)
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with closing(
            sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, uri=True, autocommit=True)
        ) as store:
            store.row_factory = sqlite3.Row
            _read_pragma(store, "application_id")  # Rolls back a creation that was interrupted.
            if create and not path.stat().st_size:
                _create_schema(store, path)
            _check_format(store, path, create)
            store.executescript("PRAGMA foreign_keys = ON; PRAGMA trusted_schema = OFF")
            if create:
                store.execute("PRAGMA journal_mode = WAL")
            yield store
    except sqlite3.DatabaseError as error:
        sqlite_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if sqlite_code == sqlite3.SQLITE_NOTADB:
            raise _create_format_error(path, create) from None
        if sqlite_code not in _ERRORS_BY_SQLITE_CODE:
            raise
        code, remedy = _ERRORS_BY_SQLITE_CODE[sqlite_code]
        error_type = VedetteError if code == ErrorCode.WRITE_FAILED else InputError
        raise error_type(f"{path}: {error}. {remedy}.", code) from error


@contextmanager
def begin_transaction(store: Store, is_write: bool = True) -> Iterator[None]:
    """Commit the block atomically, or read one snapshot. A nested block joins the outer one."""
    if store.in_transaction:
        yield
        return
    store.execute("BEGIN IMMEDIATE" if is_write else "BEGIN")
    try:
        yield
        store.execute("COMMIT")
    finally:
        if store.in_transaction:
            store.execute("ROLLBACK")


def has_table(store: Store, name: str) -> bool:
    """An optional table exists only once it has been written to."""
    return bool(store.execute("SELECT 1 FROM sqlite_schema WHERE name = ?", [name]).fetchone())


def count_used_bytes(store: Store) -> int:
    page_count = _read_pragma(store, "page_count") - _read_pragma(store, "freelist_count")
    return page_count * _read_pragma(store, "page_size")


def escape_surrogates(text: str) -> str:
    """Make a command-line argument that is not UTF-8 acceptable to SQLite."""
    return text.encode(errors="backslashreplace").decode()


def _read_pragma(store: Store, name: str) -> int:
    return int(store.execute(f"PRAGMA {name}").fetchone()[0])


def _create_empty_file(path: Path) -> None:
    """SQLite gives the -wal and -shm files the permissions of this one."""
    check_regular_file(path)
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # An existing file is not opened: closing it would release this process's SQLite locks.
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, _OWNER_ONLY))


def _create_schema(store: Store, path: Path) -> None:
    with translate_write_errors(path):
        path.chmod(_OWNER_ONLY)
    with begin_transaction(store):
        if not _read_pragma(store, "application_id"):  # Another writer may have been first.
            store.executescript(
                f"{_SCHEMA} PRAGMA application_id = {_APPLICATION_ID}; "
                f"PRAGMA user_version = {FORMAT_VERSION}"
            )


def _check_format(store: Store, path: Path, is_output: bool) -> None:
    if _read_pragma(store, "application_id") != _APPLICATION_ID:
        raise _create_format_error(path, is_output)
    if (version := _read_pragma(store, "user_version")) > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade Vedette.",
            ErrorCode.NEWER_FORMAT,
        )


def _create_format_error(path: Path, is_output: bool) -> InputError:
    if is_output:
        return InputError(
            f"{path}: exists, and is not a Vedette store. Specify another file with --store.",
            ErrorCode.OUTPUT_EXISTS,
        )
    return InputError(
        f"{path}: is not a Vedette store. Create one with `vedette hunt LOGS --store FILE`.",
        ErrorCode.UNSUPPORTED_FORMAT,
    )
