"""`RecentLogs`: at most one day of a site's logs, parsed once and replayed with each model."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np
import polars as pl

from vedette.durations import HOUR
from vedette.section import Array
from vedette.storage.model_file import ModelFile
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.frame_file import FrameFile
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.logs.event_time import compute_event_times
from vedette.traffic.logs.sensor import SensorBatch
from vedette.traffic.ranking.learned import LearnedRanking

MAX_HOUR_COUNT = 24
_MAX_JUDGED_HOUR_COUNT = MAX_HOUR_COUNT // 2


class RecentLogs:
    """The batches are on disk, so that the models can run in turn: an engine takes 100 MB."""

    def __init__(self, batches: Iterable[SensorBatch], hours: Sequence[int]) -> None:
        """Retain the records whose event times are in `hours` since the epoch."""
        self._file = FrameFile()
        self._frame_indices: list[tuple[int, dict[str, int]]] = []
        for batch in batches:
            flows, events = batch.filter_frames(
                lambda rows: rows.filter(np.isin(compute_event_times(rows) // HOUR, hours))
            )
            if len(flows) or events:
                indices = {name: self._file.append_frame(rows) for name, rows in events.items()}
                self._frame_indices.append((self._file.append_frame(flows), indices))

    def __iter__(self) -> Iterator[SensorBatch]:
        for flow_index, event_indices in self._frame_indices:
            events = {name: self._file.read_frame(index) for name, index in event_indices.items()}
            yield SensorBatch(self._file.read_frame(flow_index), events)


def select_replay_hours(
    end_times: Array, row_classes: Array, judged_incidents: Iterable[Incident]
) -> list[int]:
    """Return the hours of the labeled attacks and of `judged_incidents`, and then the latest.

    Each attack class and each incident gets one hour before any gets a second.
    """
    flows = pl.DataFrame({"hour": (end_times // HOUR).astype(np.int64), "class": row_classes})
    logged_hours = flows["hour"].unique().sort(descending=True)
    counts = flows.filter(pl.col("class") > 0).group_by("class", "hour").len()
    busiest = counts.sort("len", "hour", "class", descending=True)
    hour_lists = [part["hour"] for part in busiest.partition_by("class")]
    hour_lists += (
        logged_hours.filter(logged_hours.is_between(item.first_seen // HOUR, item.last_seen / HOUR))
        for item in sorted(judged_incidents, key=lambda item: -item.last_seen)
    )
    interleaved = dict.fromkeys(chain.from_iterable(zip_longest(*hour_lists)))
    judged_hours = [hour for hour in interleaved if hour is not None][:_MAX_JUDGED_HOUR_COUNT]
    return list(dict.fromkeys([*judged_hours, *logged_hours]))[:MAX_HOUR_COUNT]


def iter_incidents(
    batches: Iterable[SensorBatch], model_file: ModelFile | None, home_net: Sequence[str]
) -> Iterator[Incident]:
    """Yield the incidents and findings with `model_file`, but without its learned ranking."""
    closed_incidents: list[Incident] = []
    engine = DetectionEngine(model_file, home_net, on_close=closed_incidents.append)
    engine.learned_ranking = LearnedRanking()
    for batch in batches:
        engine.process_batch(*batch)
        yield from closed_incidents
        closed_incidents.clear()
    yield from engine.tracker.list_open_incidents()
