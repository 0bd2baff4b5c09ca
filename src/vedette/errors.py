"""Failures that a user can act on. The command line prints them without a traceback."""

from enum import StrEnum


class ErrorCode(StrEnum):
    """The stable identifier of a failure. Messages may be reworded, and codes may not."""

    description: str

    def __new__(cls, code: str, description: str) -> ErrorCode:
        member = str.__new__(cls, code)
        member._value_, member.description = code, description
        return member

    FILE_NOT_FOUND = "file-not-found", "An input path does not exist."
    UNREADABLE_FILE = "unreadable-file", "An input cannot be opened or decompressed."
    EMPTY_INPUT = "empty-input", "An input has no rows, flows or images."
    UNSUPPORTED_FORMAT = "unsupported-format", "An input is not in a format that the command reads."
    MALFORMED_INPUT = "malformed-input", "An input violates its own format."
    AMBIGUOUS_INPUT = "ambiguous-input", "An input has several readings. An option selects one."
    LIMIT_EXCEEDED = "limit-exceeded", "An input is over a stated limit of size, nesting or rate."
    CORRUPT_FILE = "corrupt-file", "A file that Vedette stored is truncated or invalid."
    NEWER_FORMAT = "newer-format", "A later release stored the file."
    COLUMN_NOT_FOUND = "column-not-found", "A required column is missing."
    INVALID_VALUE = "invalid-value", "A value cannot be parsed or is out of range."
    INVALID_LABELS = "invalid-labels", "The labels do not give usable classes."
    INSUFFICIENT_DATA = "insufficient-data", "There are too few rows, columns or sites."
    INPUT_MISMATCH = (
        "input-mismatch",
        "The input does not resemble the training data or the earlier map.",
    )
    DOMAIN_MISMATCH = "domain-mismatch", "The model and the data are of different data domains."
    SITE_MISMATCH = "site-mismatch", "The sites' data or software disagree."
    INVALID_OPTION = "invalid-option", "An option has an unknown name or an invalid value."
    MISSING_OPTION = "missing-option", "The data needs an option that was not given."
    CONFLICTING_OPTIONS = (
        "conflicting-options",
        "An option does not apply to the data or to another option.",
    )
    UNSUPPORTED_MODEL = "unsupported-model", "The model does not support the operation."
    INVALID_PLUGIN = "invalid-plugin", "A registered class does not meet its contract."
    OUTPUT_EXISTS = "output-exists", "Writing would replace a file that the command did not create."
    WRITE_FAILED = "write-failed", "An output cannot be written."
    RESOURCE_BUSY = "resource-busy", "Another process holds a file, directory or port."
    CHECKPOINT_MISMATCH = "checkpoint-mismatch", "Stored state is of other settings or other data."
    DIVERGED = "diverged", "Training produced no usable model."
    NO_VALID_REPLY = "no-valid-reply", "Too few sites sent a valid reply."
    INVALID_MESSAGE = "invalid-message", "A network message failed validation."
    POLICY_VIOLATION = "policy-violation", "The run needs something that the site's policy forbids."
    VERSION_MISMATCH = "version-mismatch", "The two ends run different releases."
    INVALID_CREDENTIALS = (
        "invalid-credentials",
        "An invite, key or certificate is invalid, expired or not enrolled.",
    )
    CONNECTION_FAILED = "connection-failed", "The other end cannot be reached, or it disconnected."
    RUN_ABORTED = "run-aborted", "The coordinator stopped with the error that the message quotes."
    MISSING_DEPENDENCY = (
        "missing-dependency",
        "An optional extra, an external program or a device is not available.",
    )
    PERMISSION_DENIED = (
        "permission-denied",
        "The operation needs a privilege that the process lacks.",
    )
    DOWNLOAD_FAILED = "download-failed", "A data set or a backbone cannot be downloaded."
    OUT_OF_MEMORY = "out-of-memory", "The process ran out of memory."


class VedetteError(Exception):
    """A failure whose message names the location, the cause and the remedy."""

    exit_code = 1
    code: ErrorCode | None = None

    def __init__(self, message: str, code: ErrorCode | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code


class InputError(VedetteError, ValueError):
    """A file, frame or option that cannot be used as it is."""

    exit_code = 2


class CorruptFileError(InputError):
    code = ErrorCode.CORRUPT_FILE


class DivergedError(VedetteError):
    code = ErrorCode.DIVERGED


class MissingExtraError(VedetteError, ImportError):
    exit_code = 2
    code = ErrorCode.MISSING_DEPENDENCY


class BadMessageError(VedetteError):
    """An invalid message, which is rejected while the run continues."""

    code = ErrorCode.INVALID_MESSAGE


class PolicyError(InputError):
    """The site leaves the run. The coordinator sees the message, so it names no path or value."""

    code = ErrorCode.POLICY_VIOLATION
