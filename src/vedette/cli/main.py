"""The `vedette` program: its command table, and the mapping of errors to exit statuses."""

import atexit
import errno
import gc
import logging
import sys
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from vedette.cli import console, demo, network, scoring, standing, traffic, training, triage
from vedette.cli.display import escape_control_characters
from vedette.cli.options import Command, QuietOption, add_quiet_option
from vedette.config.groups import insert_registry_names
from vedette.errors import ErrorCode, VedetteError
from vedette.progress import logger

_DATA_PANEL = "Data and papers"
_COMMANDS_BY_PANEL: dict[str, dict[str, Command]] = {
    "Find intrusions": {
        "demo": demo.run_demo_command,
        "hunt": traffic.run_hunt_command,
        "watch": traffic.run_watch_command,
        "incidents": triage.run_incidents_command,
        "verdict": triage.run_verdict_command,
        "console": console.run_console_command,
    },
    "Train": {
        "train": training.run_train_command,
        "compare": training.run_compare_command,
    },
    "Use a model": {
        "predict": scoring.run_predict_command,
        "map": scoring.run_map_command,
        "evaluate": scoring.run_evaluate_command,
        "calibrate": scoring.run_calibrate_command,
        "export": scoring.run_export_command,
    },
    "Train across machines": {
        "enroll": network.run_enroll_command,
        "serve": network.run_serve_command,
        "join": network.run_join_command,
        "status": standing.run_status_command,
        "rollback": standing.run_rollback_command,
    },
    _DATA_PANEL: {
        "inspect": scoring.run_inspect_command,
        "flows": traffic.run_flows_command,
        "reproduce": training.run_reproduce_command,
    },
}
_ERROR_CODE_BY_ERRNO: dict[int | None, ErrorCode] = {
    errno.ENOENT: ErrorCode.FILE_NOT_FOUND,
    errno.ENOMEM: ErrorCode.OUT_OF_MEMORY,
    **dict.fromkeys((errno.EACCES, errno.EPERM), ErrorCode.PERMISSION_DENIED),
    **dict.fromkeys((errno.EBUSY, errno.EADDRINUSE), ErrorCode.RESOURCE_BUSY),
    **dict.fromkeys((errno.ECONNREFUSED, errno.ECONNRESET), ErrorCode.CONNECTION_FAILED),
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EPIPE), ErrorCode.WRITE_FAILED
    ),
}


class _HelpMixin:
    """Completes the options' help at run time, after plugins have been registered."""

    def get_params(self, ctx: Any) -> Any:
        """Return the parameters, with registry names in their help and no metavar on flags."""
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""  # Typer would print `<bool>`, as if a flag took a value.
            if parameter.help:
                parameter.help = insert_registry_names(parameter.help)
        return parameters


class _Command(_HelpMixin, TyperCommand): ...


class _Group(_HelpMixin, TyperGroup): ...


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up on each call, because a progress bar replaces it.
        print(escape_control_characters(record.getMessage()), file=sys.stderr)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"vedette {version('vedette')}")
        raise typer.Exit


def _apply_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
    quiet: QuietOption = False,
) -> None:
    logger.setLevel(logging.ERROR if quiet else logging.NOTSET)


def _create_app() -> typer.Typer:
    root_app = typer.Typer(
        cls=_Group,
        callback=_apply_global_options,
        help="Train one detector across sites that keep their data, and score it at line rate.",
        epilog="Start with `vedette demo`. For an example of any command: vedette COMMAND --help",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    for panel, commands in _COMMANDS_BY_PANEL.items():
        for name, command in commands.items():
            root_app.command(name, cls=_Command, rich_help_panel=panel)(add_quiet_option(command))
    data_app = typer.Typer(cls=_Group, help="Download public datasets.", no_args_is_help=True)
    data_app.command("get", cls=_Command)(add_quiet_option(scoring.run_data_get_command))
    root_app.add_typer(data_app, name="data", rich_help_panel=_DATA_PANEL)
    return root_app


app = _create_app()
_STDERR_HANDLER = _StderrHandler()


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    # The libraries create many long-lived objects. Full collections would traverse them several
    # times during import and again at exit, which costs a fifth of a short run.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(_skip_final_collection)
    logger.addHandler(_STDERR_HANDLER)
    try:
        app()
    except VedetteError as error:
        _exit_with_error(str(error), error.code, error.exit_code)
    except MemoryError:
        _exit_with_error(
            "out of memory. Use a smaller input or a machine with more memory.",
            ErrorCode.OUT_OF_MEMORY,
        )
    except OSError as error:
        path = error.filename2 or error.filename
        _exit_with_error(
            f"{path}: {error.strerror}." if path else str(error),
            # Writers raise `WriteError`, so the remaining failures are reads.
            _ERROR_CODE_BY_ERRNO.get(error.errno, ErrorCode.UNREADABLE_FILE),
        )


def _skip_final_collection() -> None:
    # timm imports triton through torch._dynamo. Its bindings report uncollected objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()


def _exit_with_error(message: str, code: ErrorCode | None, exit_status: int = 1) -> NoReturn:
    logger.error(f"Error: {message} [{code}]" if code else f"Error: {message}")
    sys.exit(exit_status)
