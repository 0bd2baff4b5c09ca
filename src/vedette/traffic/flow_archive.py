"""The features of all of a site's flows in a temporary file, for when memory holds a sample.

A baseline is of peaks and an incident is a sum over flows, so a sample can estimate neither.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import polars as pl

from vedette.traffic.detectors.baseline import BEHAVIORS, PERIOD_SECONDS
from vedette.traffic.frame_file import FrameFile

SHARD_FLOW_COUNT = 1 << 17

_PEAK_KEYS = ("direction", "service", "label", "presumed", "log_index")


class FlowShard(NamedTuple):
    peaks: pl.DataFrame
    """One row for each period, stratum and label, with the peak level of each behavior.

    Its `time` is that of the first flow, and its `last_time` that of the last.
    """
    read_flows: Callable[[], pl.DataFrame]


class FlowArchive:
    """Holds frames of `read_flow_history`."""

    def __init__(self, frames: Iterable[pl.DataFrame]) -> None:
        self.transform: Callable[[pl.DataFrame], pl.DataFrame] = lambda flows: flows
        """Applied on reading, for labels that are known only after the last flow."""
        self._file = FrameFile()
        self._peaks: list[pl.DataFrame] = []
        self._pending: list[pl.DataFrame] = []
        for frame in frames:
            self.add_flows(frame)
        self.flush()

    def add_flows(self, flows: pl.DataFrame) -> None:
        for part in flows.iter_slices(SHARD_FLOW_COUNT):
            self._pending.append(part)
            if sum(map(len, self._pending)) >= SHARD_FLOW_COUNT:
                self.flush()

    def flush(self) -> None:
        """Write the pending flows as a shard."""
        if not self._pending:
            return
        flows, self._pending = pl.concat(self._pending), []
        self._peaks.append(_summarize_peaks(flows))
        self._file.append_frame(flows)

    def list_shards(self) -> list[FlowShard]:
        self.flush()
        return [
            FlowShard(self.transform(peaks), partial(self._read_shard, index))
            for index, peaks in enumerate(self._peaks)
        ]

    def _read_shard(self, index: int) -> pl.DataFrame:
        return self.transform(self._file.read_frame(index))


def _summarize_peaks(flows: pl.DataFrame) -> pl.DataFrame:
    """The gates are applied and then set to 1, so that a row has the levels of its peaks."""
    behaviors = [behavior for behavior in BEHAVIORS if behavior.feature_name in flows.columns]
    gates = {behavior.feature_name: behavior.gate_feature_name for behavior in behaviors}
    gated = flows.lazy().with_columns(
        *(pl.col(name) * pl.col(gate) for name, gate in gates.items() if gate),
        *(pl.lit(1, pl.Float32).alias(gate) for gate in set(gates.values()) if gate),
    )
    period = (pl.col("time") // PERIOD_SECONDS).alias("period")
    peaks = gated.group_by(period, *_PEAK_KEYS).agg(
        pl.col(gates.keys()).max(),
        pl.exclude(*gates, *_PEAK_KEYS, "time").first(),
        pl.min("time"),
        last_time=pl.max("time"),
    )
    return peaks.select(*flows.columns, "last_time").collect()
