"""The secure sum of summaries that are mostly zero.

Masked cells are uniformly random, so they cannot be compressed. The sites therefore first sum which
blocks they fill, and then mask only those blocks, with several small counts in each 64-bit word.
"""

import math
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from vedette.federation.lanes import MAX_LANE_COUNT, pack_lanes, select_lane_count, unpack_lanes
from vedette.federation.query import Query, Sum, Unsupported, execute_per_site
from vedette.federation.reply_validation import ReplyContext, ReplyFault, check_finite
from vedette.federation.request_validation import RequestContext, expect_sections, require_valid
from vedette.federation.site import Site
from vedette.section import Array, Arrays, Section

type Layout = dict[
    str, tuple[Literal["i", "f"], Annotated[list[NonNegativeInt], Field(max_length=8)]]
]
"""The dtype kind and the shape of each array of a summary."""

BLOCK_SIZE = 32
_REAL_PREFIX = "sums "


def describe_layout(summary: Arrays) -> Layout:
    return {
        name: ("f" if values.dtype.kind == "f" else "i", list(values.shape))
        for name, values in summary.items()
    }


def count_blocks(layout: Layout) -> int:
    cell_count = sum(math.prod(shape) for kind, shape in layout.values() if kind == "i")
    return math.ceil(cell_count / BLOCK_SIZE)


def assemble_summary(total: Arrays, layout: Layout, is_filled: Array, lane_count: int) -> Arrays:
    """Invert `SUM_SUMMARY`. Raise `KeyError` or `ValueError` if `total` does not fit `layout`."""
    blocks = np.zeros((len(is_filled), BLOCK_SIZE), np.int64)
    lanes = unpack_lanes(total["counts"], lane_count, int(is_filled.sum()) * BLOCK_SIZE)
    blocks[is_filled] = lanes.reshape(-1, BLOCK_SIZE)
    summary, start = {}, 0
    for name, (kind, shape) in sorted(layout.items()):
        if kind == "f":
            summary[name] = total[_REAL_PREFIX + name].reshape(shape)
        else:
            end = start + math.prod(shape)
            summary[name], start = blocks.ravel()[start:end].reshape(shape), end
    return summary


class RetainedSummary:
    """The site extension that holds the exact summary between its request and its secure sum."""

    def __init__(self, site: Site) -> None:
        self._blocks: Array | None = None
        self._real_sums: Arrays = {}

    def store_summary(self, summary: Arrays) -> None:
        self._real_sums = {
            _REAL_PREFIX + name: values
            for name, values in summary.items()
            if values.dtype.kind == "f"
        }
        counts = [
            values.ravel() for _, values in sorted(summary.items()) if values.dtype.kind != "f"
        ]
        padding = np.zeros(-sum(map(len, counts)) % BLOCK_SIZE, np.int64)
        self._blocks = np.concatenate([*counts, padding], dtype=np.int64).reshape(-1, BLOCK_SIZE)

    def mark_filled_blocks(self, packing: Section) -> Section | None:
        if self._blocks is None:
            return None
        is_filled = pack_lanes(self._blocks.any(axis=1), packing.metadata["lane_count"])
        max_count = self._blocks.max(initial=0)
        return Section({}, {"blocks": is_filled, "max_count": np.array([max_count])})

    def pack_cells(self, packing: Section) -> Section | None:
        """Return None if `packing` omits a filled block, which would erase the site's rows."""
        blocks, self._blocks = self._blocks, None
        if blocks is None:
            return None
        is_requested = np.unpackbits(packing.arrays["blocks"], count=len(blocks)).astype(bool)
        counts, lane_count = blocks[is_requested], packing.metadata["lane_count"]
        overflows = lane_count > select_lane_count(int(counts.max(initial=0)))
        if overflows or blocks[~is_requested].any():
            return None
        return Section({}, {"counts": pack_lanes(counts, lane_count), **self._real_sums})


def create_packing(lane_count: int, is_filled: Array) -> Section:
    """Return the request of both queries."""
    return Section({"lane_count": lane_count}, {"blocks": np.packbits(is_filled)})


def _validate_packing(context: RequestContext, packing: Section) -> None:
    blocks, lane_count = packing.arrays.get("blocks"), packing.metadata.get("lane_count")
    is_valid = (
        type(lane_count) is int
        and 1 <= lane_count <= MAX_LANE_COUNT
        and blocks is not None
        and blocks.dtype == np.uint8
        and blocks.ndim == 1
    )
    require_valid(is_valid, "its packing is invalid")


def _declare_sum(
    name: str,
    description: str,
    step: Callable[[RetainedSummary, Section], Section | None],
    reply_key: str,
) -> Query:
    def validate_reply(reply: Section, context: ReplyContext) -> ReplyFault | None:
        return check_finite(reply.arrays) if reply_key in reply.arrays else ReplyFault.INVALID_SHAPE

    return Query(
        name=name,
        description=description,
        execute=execute_per_site(
            lambda site, packing: step(site.get_extension(RetainedSummary), packing)
        ),
        validate_request=expect_sections(packing=_validate_packing),
        validate_reply=validate_reply,
        aggregation=Sum(),
        privacy=Unsupported("a private site sends its summaries with noise", is_skippable=True),
        requires=(),
        requires_secure_sum=True,
        allows_dropout=False,  # The sum is then repeated, and the two would differ by one site.
    )


SUM_OCCUPANCY = _declare_sum(
    "sum_occupancy",
    "Which parts of each summary are not empty (by secure sum)",
    RetainedSummary.mark_filled_blocks,
    "blocks",
)
SUM_SUMMARY = _declare_sum(
    "sum_summary",
    "The summaries' counts and sums (by secure sum)",
    RetainedSummary.pack_cells,
    "counts",
)
