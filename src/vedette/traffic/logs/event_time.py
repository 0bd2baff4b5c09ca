"""The time by which records are ordered."""

import polars as pl

from vedette.section import Array


def compute_event_times(rows: pl.DataFrame) -> Array:
    """Return the end time of each flow, or the `ts` of each protocol event."""
    times = rows["ts"].to_numpy()
    # Only flows have packet counts. A plugin's protocol log can have a `duration` of its own.
    return times + rows["duration"].to_numpy() if "orig_pkts" in rows else times


def drop_earlier_rows(rows: pl.DataFrame, start_time: float | None) -> pl.DataFrame:
    """Return the flows or events since `start_time`, or all of them if it is None."""
    return rows if start_time is None else rows.filter(compute_event_times(rows) >= start_time)
