"""`vedette.watch`: score a flow source continuously and yield EVE alerts."""

import os
from collections.abc import Sequence
from pathlib import Path

from vedette.api.model import DEFAULT_MODEL, Model, StrPath
from vedette.errors import ErrorCode, InputError
from vedette.io.files import (
    OutputType,
    check_directory_writable,
    check_existing_content,
    check_not_input,
    check_output,
    get_source_path,
    has_unrecognized_content,
)
from vedette.traffic.features.addresses import parse_cidr_list
from vedette.traffic.logs.follower import is_live_source
from vedette.traffic.triage.allow_list import AllowList
from vedette.traffic.triage.recorder import resolve_store_options
from vedette.traffic.watch.eve import ALERT_LOG_OUTPUT, DEFAULT_SID_BASE, SID_COUNT
from vedette.traffic.watch.monitor import Monitor, MonitorOptions, ReloadingModelFile
from vedette.traffic.watch.state import WATCH_STATE_OUTPUT, get_default_state_path
from vedette.traffic.watch.webhook import resolve_webhook_options

_MAX_SID_BASE = 2**31 - SID_COUNT


def watch(
    model: Model | StrPath,
    source: StrPath,
    output: StrPath | None = None,
    *,
    once: bool = False,
    state: StrPath | None = None,
    allow: StrPath | Sequence[StrPath] = (),
    home_net: str | Sequence[str] = (),
    metrics: int | str | None = None,
    sid_base: int | None = None,
    store: StrPath | None = None,
    retention: str | None = None,
    max_store_mb: float | None = None,
    webhook: str | None = None,
    webhook_severity: str | None = None,
    force: bool = False,
) -> Monitor:
    """Return an iterable of the EVE alerts of a flow log, a capture, `-` or `iface:NAME`.

    The source is read during iteration. The options are those of `vedette watch`. If `model` is a
    path, the model is reloaded whenever that file changes. The string "default" selects the
    built-in detectors alone.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"source must be the path of a log, a capture or a stream, not a "
            f"{type(source).__name__}.",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    sid_base = DEFAULT_SID_BASE if sid_base is None else sid_base
    if not 0 < sid_base <= _MAX_SID_BASE:
        raise InputError(
            f"--sid-base must be from 1 to {_MAX_SID_BASE:,}, but is {sid_base}.",
            ErrorCode.INVALID_OPTION,
        )
    source_name = os.fspath(source)
    output_path = _expand_path(output) if output else None
    is_default = model == DEFAULT_MODEL
    inputs = [source] if is_default or isinstance(model, Model) else [source, model]
    _check_distinct_files([*inputs, output, state, store])
    state_path = None
    if not once and is_live_source(source_name):
        state_path = (
            _expand_path(state) if state else get_default_state_path(source_name, output_path)
        )
    elif state:
        raise InputError(
            "--state applies only when following a growing log or an interface. Remove it.",
            ErrorCode.CONFLICTING_OPTIONS,
        )
    allow_entries = [allow] if isinstance(allow, str | os.PathLike) else allow
    protected_paths = [get_source_path(source_name), *map(_expand_path, (*inputs, *allow_entries))]
    if store:
        check_not_input(
            _expand_path(store), [path for path in protected_paths if not path.is_dir()]
        )
        protected_paths.append(_expand_path(store))
    if output_path:
        _check_alert_output(output_path, protected_paths, force)
        protected_paths.append(output_path)
    if state_path:
        protected_paths = _select_protected_paths(state_path, WATCH_STATE_OUTPUT, protected_paths)
        check_output(state_path, WATCH_STATE_OUTPUT, protected_paths, force=force)
    options = MonitorOptions(
        source=source_name,
        once=once,
        output_path=output_path,
        state_path=state_path,
        home_net=parse_cidr_list(home_net),
        allow_list=AllowList(allow_entries),
        metrics_address=None if metrics is None else str(metrics),
        sid_base=sid_base,
        force=force,
        webhook=resolve_webhook_options(webhook, webhook_severity),
        store=resolve_store_options(store, retention, max_store_mb),
    )
    if is_default:
        return Monitor(None, options)
    if isinstance(model, Model):
        return Monitor(model.model_file, options)
    return Monitor(ReloadingModelFile(_expand_path(model)), options)


def _check_distinct_files(paths: Sequence[StrPath | None]) -> None:
    resolved_paths = [_expand_path(path).resolve() for path in paths if path]
    for path in resolved_paths:
        if resolved_paths.count(path) > 1:
            raise InputError(
                f"{path}: is specified twice. MODEL, SOURCE, --output, --state and --store must "
                "be different files.",
                ErrorCode.OUTPUT_EXISTS,
            )


def _check_alert_output(path: Path, input_paths: list[Path], force: bool) -> None:
    """Check `path` for appending. It may be a pipe, or a file in a read-only directory."""
    if path.is_dir():
        raise InputError(
            f"{path}: is a directory. Specify a file with --output.", ErrorCode.OUTPUT_EXISTS
        )
    if not path.exists():
        check_directory_writable(path.parent, path)
    elif path.is_file():
        check_not_input(path, _select_protected_paths(path, ALERT_LOG_OUTPUT, input_paths))
        check_existing_content(path, ALERT_LOG_OUTPUT, force=force)


def _select_protected_paths(
    output_path: Path, output_type: OutputType, input_paths: list[Path]
) -> list[Path]:
    """Return the inputs that `output_path` must not overlap.

    A source directory may contain the alerts and the state, because they are not read as flows.
    """
    if has_unrecognized_content(output_path, output_type):
        return input_paths
    return [path for path in input_paths if not path.is_dir()]


def _expand_path(path: StrPath) -> Path:
    return Path(path).expanduser()
