"""Removal of the records that another record of the same stream supersedes."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import polars as pl

from vedette.traffic.logs.event_parser import TRANSACTION_SCHEMA
from vedette.traffic.logs.event_time import compute_event_times
from vedette.traffic.logs.ordering import merge_sorted_streams, sort_rows

RESPONSE_TIMEOUT_SECONDS = 10
"""In log time. Zeek's `dns_session_timeout` has the same value."""

_FORMAT_TOLERANCE_SECONDS = 60
"""Sensors disagree about the last packet of a connection, and their clocks differ."""

_MAX_UNFINISHED_GROWTH = 100_000
IS_REQUEST = pl.col("_is_request").fill_null(False)
TRANSACTION_KEY = ("uid", "_transaction_id")
# The sum is symmetric, because sensors can disagree about the originator.
_ENDPOINTS_HASH = pl.sum_horizontal(
    pl.struct(ip=f"{side}_ip", port=f"{side}_port").hash() // 2 for side in ("src", "dest")
)
_CONNECTION_ID = pl.coalesce(
    "uid", pl.concat_str("ts", "src_ip", "src_port", "dest_ip", "dest_port", separator=" ")
)


def merge_formats(streams: Sequence[Iterator[pl.DataFrame]]) -> Iterator[pl.DataFrame]:
    """Merge one log's sorted streams, one for each format, in order of preference.

    A record is dropped if a preferred format has the same endpoints at about the same time.
    """
    if len(streams) == 1:
        return streams[0]

    def add_rank(rank: int, blocks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        return (block.with_columns(_rank=pl.lit(rank)) for block in blocks)

    ranked_streams = [add_rank(rank, stream) for rank, stream in enumerate(streams)]
    blocks = _drop_superseded_rows(
        merge_sorted_streams(ranked_streams),
        _ENDPOINTS_HASH,
        pl.col("_rank"),
        _FORMAT_TOLERANCE_SECONDS,
    )
    return (block.drop("_rank") for block in blocks)


def drop_answered_requests(blocks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Drop the requests that have a response from sorted EVE events, and the pairing columns."""
    transaction_hash = pl.struct(TRANSACTION_KEY).hash()
    blocks = _drop_superseded_rows(
        blocks, transaction_hash, IS_REQUEST.cast(pl.Int32), RESPONSE_TIMEOUT_SECONDS
    )
    return (block.drop(*TRANSACTION_SCHEMA) for block in blocks)


def _drop_superseded_rows(
    blocks: Iterator[pl.DataFrame], key: pl.Expr, rank: pl.Expr, tolerance: float
) -> Iterator[pl.DataFrame]:
    """Drop each row that is within `tolerance` of a row with the same key and a lower rank."""
    pending_rows = pl.DataFrame()
    window = pl.DataFrame()  # The keys of `pending_rows`, after those of recently released rows.
    nonempty_blocks: Iterator[pl.DataFrame | None] = (block for block in blocks if len(block))
    for block in chain(nonempty_blocks, [None]):
        if block is not None:
            pending_rows = pending_rows.vstack(block)
            times = compute_event_times(block)
            window = window.vstack(block.select(time=pl.Series(times), key=key, rank=rank))
        if pending_rows.is_empty():
            continue
        max_time = np.inf if block is None else window["time"][-1] - tolerance
        candidates = window.tail(len(pending_rows)).filter(pl.col("time") < max_time)
        is_retained = np.ones(len(candidates), bool)
        for candidate_rank in set(candidates["rank"].unique()) - {0}:
            matches = (
                candidates.with_row_index()
                .filter(rank=candidate_rank)
                .join_asof(
                    window.filter(pl.col("rank") < candidate_rank),
                    on="time",
                    by="key",
                    strategy="nearest",
                    tolerance=tolerance,
                    check_sortedness=False,
                )
            )
            is_retained[matches.drop_nulls("rank_right")["index"].to_numpy()] = False
        yield pending_rows.head(len(candidates)).filter(is_retained)
        pending_rows = pending_rows.slice(len(candidates))
        window = window.filter(pl.col("time") >= max_time - tolerance)


class OpenConnectionTable:
    """The last running total of each connection that has no final record yet."""

    def __init__(self) -> None:
        self._totals = pl.DataFrame()
        self._compacted_count = 0

    def add_totals(self, totals: pl.DataFrame) -> None:
        self._totals = self._totals.vstack(totals)
        if len(self._totals) > 2 * self._compacted_count + _MAX_UNFINISHED_GROWTH:
            self._totals = self.get_last_totals()
            self._compacted_count = len(self._totals)

    def discard_finished(self, flows: pl.DataFrame) -> None:
        """Forget the connections whose final record is in `flows`."""
        if len(self._totals):
            finished_ids = flows.select(_CONNECTION_ID).to_series().implode()
            self._totals = self._totals.filter(~_CONNECTION_ID.is_in(finished_ids))

    def get_last_totals(self) -> pl.DataFrame:
        if self._totals.is_empty():
            return self._totals
        # A stable sort by packet count orders the totals that have the same end time.
        totals = sort_rows(self._totals).sort(
            pl.col("orig_pkts") + pl.col("resp_pkts"), maintain_order=True
        )
        return totals.filter(_CONNECTION_ID.is_last_distinct())
