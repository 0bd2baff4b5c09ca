"""The metrics that a networked site reports only as a range."""

from collections.abc import Callable, Mapping
from typing import Any


def format_metric(metrics: Mapping[str, Any], key: str, format_value: Callable[[Any], str]) -> str:
    """Format the metric `key`, or its range if the stored value is only an estimate."""
    low, high = metrics.get("accuracy_range") or (0, 0)
    is_error_rate = key == "false_alarm_rate" and metrics.get("detection_rate") is None
    if low == high or metrics.get(key) is None or not (key == "accuracy" or is_error_rate):
        return format_value(metrics.get(key))
    return " to ".join(map(format_value, (100 - high, 100 - low) if is_error_rate else (low, high)))
