"""Jinja rendering, and the value formats used in reports."""

import math
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from vedette.progress import format_count
from vedette.report.ranges import format_metric

MISSING_VALUE_TEXT = "\N{EN DASH}"
_MINUS_SIGN = "\N{MINUS SIGN}"


def render_page(template_name: str, **context: Any) -> bytes:
    """Render a template as UTF-8. Every value that is not `Markup` is HTML-escaped."""
    template = _get_environment().get_template(template_name)
    page = template.render(**context, version=version("vedette"))
    return page.encode(errors="backslashreplace")  # A file name may not be valid Unicode.


def format_percent(value: float | None) -> str:
    """Format a percentage with enough decimals that it is never rounded to 0% or 100%."""
    if value is None:
        return MISSING_VALUE_TEXT
    distance_to_bound = min(value, 100 - value)
    if distance_to_bound <= 0:
        return f"{value:.0f}%"
    significant_digits = 2 if value < 50 else 1
    decimals = max(1, significant_digits - 1 - math.floor(math.log10(distance_to_bound)))
    return f"{value:.{decimals}f}%"


def format_number(value: float | None) -> str:
    """Format integers and large values with thousands separators, and others with 2 decimals."""
    if value is None:
        return MISSING_VALUE_TEXT
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.2f}"


def format_signed(value: float | None) -> str:
    """Format a difference with its sign, unless it rounds to zero."""
    if value is None:
        return MISSING_VALUE_TEXT
    magnitude = format_number(abs(value))
    if not magnitude.strip("0."):
        return magnitude
    return f"{'+' if value > 0 else _MINUS_SIGN}{magnitude}"


def format_byte_size(byte_count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            return f"{byte_count / scale:,.1f} {unit}"
    return f"{byte_count:.0f} bytes"


def format_user_text(text: str) -> Markup:
    """Escape a name from the user's data, isolate its text direction, and limit its width."""
    return Markup('<bdi class="name" title="{0}">{0}</bdi>').format(text)


@cache
def _get_environment() -> Environment:
    loader = PackageLoader("vedette.report")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "format_byte_size": format_byte_size,
        "format_count": format_count,
        "format_number": format_number,
        "format_metric": partial(format_metric, format_value=format_percent),
        "format_percent": format_percent,
        "format_signed": format_signed,
        "format_user_text": format_user_text,
    }
    return environment
