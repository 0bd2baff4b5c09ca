"""The geometry of charts. Positions are percentages of the plot, which templates draw as SVG."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from vedette.console.formatting import format_compact, format_timestamp
from vedette.durations import DAY, HOUR, MINUTE

type ValueFormat = Callable[[float], str]

_MAX_TIME_TICK_COUNT = 8
_MIN_TIME_BIN_COUNT, _MAX_TIME_BIN_COUNT = 30, 110
_BINS_PER_TICK = 10
_BAR_FILL = 0.8
_MIN_BAR_HEIGHT = 1.5
_CLOCK_STEPS = (
    *(1, 2, 5, 10, 15, 30),
    *(minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR for hours in (1, 2, 3, 4, 6, 12)),
)


class Tick(NamedTuple):
    position: float
    label: str


class Axis(NamedTuple):
    low: float
    high: float
    ticks: list[Tick]

    def get_position(self, value: float) -> float:
        return round(_compute_percentage(value, self.low, self.high), 2)


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    title: str


class Point(NamedTuple):
    x: float
    y: float
    """From the bottom."""
    title: str
    is_highlighted: bool


@dataclass(frozen=True)
class Plot:
    x_axis: Axis
    y_axis: Axis
    bars: Sequence[Bar] = ()
    points: Sequence[Point] = ()


def create_time_axis(start: float, end: float) -> Axis:
    end = max(end, start + 1)
    step = _choose_clock_step((end - start) / _MAX_TIME_TICK_COUNT)

    def format_tick(time: float) -> str:
        pattern = "%H:%M:%S" if step < MINUTE else "%H:%M" if time % DAY else "%b %d"
        return format_timestamp(time, pattern)

    return _create_axis(start, end, step, format_tick)


def create_value_axis(
    max_value: float, format_value: ValueFormat, *, step_count: int = 4, is_duration: bool = False
) -> Axis:
    """Return an axis from 0 to a round number that is at least `max_value`."""
    min_step = max_value / step_count
    if is_duration:
        step = _choose_clock_step(min_step) if min_step > 0.5 else _choose_decimal_step(min_step)
    else:
        step = _choose_decimal_step(max(min_step, 1))
    return _create_axis(0, step * max(math.ceil(max_value / step), 1), step, format_value)


def create_category_axis(labels: Sequence[str], max_tick_count: int = 4) -> Axis:
    """Return an axis of the indices of `labels`."""
    step = math.ceil(len(labels) / max_tick_count)
    return _create_axis(-0.5, len(labels) - 0.5, step, lambda index: labels[int(index)])


def create_time_histogram(
    amounts: Iterable[tuple[float, float]],
    start: float,
    end: float,
    resolution_seconds: int,
    format_amount: ValueFormat,
) -> tuple[Plot, float]:
    """Sum (time, amount) pairs into bins. Return the plot and the bins' width in seconds.

    The times are multiples of `resolution_seconds`, and so is the width, which avoids aliasing.
    """
    min_width = _choose_clock_step((end - start) / _MAX_TIME_BIN_COUNT)
    width = resolution_seconds * math.ceil(min_width / resolution_seconds)
    first_index, end_index = start // width, end // width + 1
    padding = max(_MIN_TIME_BIN_COUNT - (end_index - first_index), 0) // 2
    axis = create_time_axis((first_index - padding) * width, (end_index + padding) * width)

    def format_bin(time: float) -> str:
        return format_timestamp(time, "%b %d %H:%M" if width >= MINUTE else "%b %d %H:%M:%S")

    return _create_bar_plot(amounts, axis, width, format_bin, format_amount), width


def create_value_histogram(
    values: Sequence[float], format_value: ValueFormat, *, is_duration: bool = False
) -> tuple[Plot, int]:
    """Return a histogram of `values`, and the number of outliers that lie beyond its axis."""
    # One night asleep must not squeeze a beacon's intervals into the first bin.
    max_value = 1.5 * sorted(values)[int(0.9 * len(values))] or 1
    axis = create_value_axis(max_value, format_value, is_duration=is_duration)
    width = axis.high / (len(axis.ticks) - 1) / _BINS_PER_TICK

    def format_bin(low: float) -> str:
        return f"{format_value(low)} to {format_value(low + width)}"

    amounts = [(value, 1) for value in values if value < axis.high]
    plot = _create_bar_plot(amounts, axis, width, format_bin, format_compact)
    return plot, len(values) - len(amounts)


def _create_bar_plot(
    amounts: Iterable[tuple[float, float]],
    x_axis: Axis,
    width: float,
    format_bin: ValueFormat,
    format_amount: ValueFormat,
) -> Plot:
    totals: Counter[int] = Counter()
    for value, amount in amounts:
        if x_axis.low <= value < x_axis.high:
            totals[int(value // width)] += round(amount)
    y_axis = create_value_axis(max(totals.values(), default=1), format_amount, step_count=3)
    bars = [
        Bar(
            x_axis.get_position((index + (1 - _BAR_FILL) / 2) * width),
            x_axis.get_position(x_axis.low + _BAR_FILL * width),
            max(y_axis.get_position(total), _MIN_BAR_HEIGHT),
            f"{format_bin(index * width)}: {format_amount(total)}",
        )
        for index, total in sorted(totals.items())
        if total
    ]
    return Plot(x_axis, y_axis, bars)


def _create_axis(low: float, high: float, step: float, format_value: ValueFormat) -> Axis:
    indices = range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)
    ticks = [
        Tick(round(_compute_percentage(index * step, low, high), 2), format_value(index * step))
        for index in indices
    ]
    return Axis(low, high, ticks)


def _compute_percentage(value: float, low: float, high: float) -> float:
    return min(max(100 * (value - low) / (high - low), 0), 100)


def _choose_clock_step(min_seconds: float) -> float:
    steps = (step for step in _CLOCK_STEPS if step >= min_seconds)
    return next(steps, None) or DAY * _choose_decimal_step(max(min_seconds / DAY, 1))


def _choose_decimal_step(min_step: float) -> float:
    return next(step for step in _generate_decimal_steps() if step >= min_step)


def _generate_decimal_steps() -> Iterator[float]:
    for exponent in count(-3):
        yield from (factor * 10.0**exponent for factor in (1, 2, 5))
