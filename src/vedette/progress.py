"""The package logger, progress bars and message formatting.

Log messages and progress bars go to stderr, so that stdout holds only results.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

logger = logging.getLogger("vedette")
"""Progress is logged at warning level, which Python shows unless logging is configured."""

_MAX_LISTED_NAMES = 20


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 row" or "1,024 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Sequence[str], max_count: int = _MAX_LISTED_NAMES) -> str:
    """Return the first `max_count` names, quoted, followed by "and N more" for the rest."""
    listing = ", ".join(map(repr, names[:max_count]))
    omitted_count = len(names) - max_count
    return f"{listing} and {omitted_count:,} more" if omitted_count > 0 else listing


def is_progress_visible() -> bool:
    return sys.stderr.isatty() and logger.isEnabledFor(logging.WARNING)


@contextmanager
def show_progress_bar(
    description: str, total: int | None = None, unit: str = ""
) -> Iterator[Callable[[float], None]]:
    """Yield a function that sets the completed amount. Only a terminal shows the bar."""
    if not is_progress_visible():
        yield lambda completed: None
        return
    from rich import progress
    from rich.console import Console

    counter = f"{{task.completed:,.0f}}{f' of {total:,}' if total else ''} {unit}" if unit else ""
    columns = description, progress.BarColumn(), counter, progress.TimeElapsedColumn()
    estimate = ("remaining", progress.TimeRemainingColumn()) if total else ()
    console = Console(stderr=True)
    with progress.Progress(*columns, *estimate, console=console, transient=True) as display:
        task_id = display.add_task(description, total=total)
        yield lambda completed: display.update(task_id, completed=completed)


@contextmanager
def suppress_progress() -> Iterator[None]:
    """Hide warnings and progress bars, for runs that are steps of a larger job."""
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def format_fractions(fractions: Mapping[str, float]) -> str:
    """Return each name with its percentage, largest first."""
    ranked = sorted(fractions.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {fraction:.0%}" for name, fraction in ranked)
