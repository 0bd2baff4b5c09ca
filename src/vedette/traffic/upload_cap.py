"""Keeps the size of one large flow out of the peaks that a site sends.

Every other behavior counts many flows. An upload can be one flow, whose bytes then stay in the
feature of its pair of hosts for hours, so even the peaks of many periods can be that flow's size.
"""

import numpy as np
import polars as pl

from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.features.statistics import BIN_EDGES
from vedette.section import Array, Arrays
from vedette.traffic.detectors.baseline import BaselineLayout
from vedette.traffic.history import FlowChunk


def cap_upload_peaks(
    peaks: Arrays, layout: BaselineLayout, chunk: FlowChunk, row_indices: Array
) -> Arrays:
    """Lower each stratum's uploads to a level that `MIN_ROWS_TO_DISCLOSE` pairs of hosts reach."""
    behavior_index = [behavior.feature_name for behavior in layout.behaviors].index("upload")
    flows = pl.DataFrame(
        {
            "stratum": layout.get_stratum_indices(chunk.records),
            "source": chunk.source_keys,
            "destination": chunk.destination_keys,
            "upload": chunk.records.numeric_features[:, layout.feature_indices[behavior_index]],
        }
    )[row_indices]
    pairs = flows.group_by("stratum", "source", "destination").max()
    highest = pairs.group_by("stratum").agg(pl.col("upload").top_k(MIN_ROWS_TO_DISCLOSE))
    caps = np.zeros(len(layout.strata))
    for stratum_index, uploads in highest.iter_rows():
        if len(uploads) == MIN_ROWS_TO_DISCLOSE:
            caps[stratum_index] = max(min(uploads), 0)
    capped = {name: counts.copy() for name, counts in peaks.items()}
    for counts in capped.values():
        histograms = counts.reshape(*layout.shape, -1)[:, behavior_index]
        for histogram, end in zip(histograms, BIN_EDGES.searchsorted(caps, "right"), strict=True):
            histogram[end - 1] += histogram[end:].sum()
            histogram[end:] = 0
    return capped
