"""Building blocks for `Query.validate_reply`. The coordinator uses no reply before it passes."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from vedette.federation.protections.robust.site_weights import MAX_ROW_COUNT, ReportedCounts
from vedette.federation.splits import Split
from vedette.section import Arrays, Section, Sections

if TYPE_CHECKING:
    from vedette.federation.model_family import ModelSpec

type Shapes = Mapping[str, tuple[int, ...]]
type Signature = tuple[tuple[str, tuple[int, ...], str], ...]


class ReplyFault(StrEnum):
    """Each value completes the sentence "The reply ..."."""

    INVALID_SHAPE = "had the wrong names, shapes or types"
    NOT_FINITE = "held numbers that are not finite"
    OUT_OF_RANGE = "held counts that exceed the site's row count"


class ReplyContext(NamedTuple):
    site_name: str
    request: Sections
    reported_counts: ReportedCounts
    site_weights: Mapping[str, int] | None = None
    """If the reply is a sum, the multiplier of each site in it."""

    @property
    def spec(self) -> ModelSpec:
        """The agreed schema, classes and encoder. Available to an algorithm's queries."""
        assert self.reported_counts.spec, "The preparation's queries have no model spec."
        return self.reported_counts.spec

    def get_row_limit(self, split: Split | None = None) -> int:
        """Return the most rows that the reply can describe in `split`, or in all splits."""
        weights = self.site_weights or {self.site_name: 1}
        return sum(
            weight * self.reported_counts.get_row_limit(name, split)
            for name, weight in weights.items()
        )


type ReplyValidator = Callable[[Section, ReplyContext], ReplyFault | None]
type RangeCheck = Callable[[Arrays, ReplyContext], ReplyFault | None]


def expect_empty_reply(reply: Section, context: ReplyContext) -> ReplyFault | None:
    return ReplyFault.INVALID_SHAPE if reply.metadata or reply.arrays else None


def expect_metadata(schema: Any) -> ReplyValidator:
    """Return a validator that checks a reply's JSON metadata against a pydantic type."""
    adapter = TypeAdapter(schema)

    def validate_reply(reply: Section, context: ReplyContext) -> ReplyFault | None:
        try:
            adapter.validate_python(reply.metadata)
        except ValidationError:
            return ReplyFault.INVALID_SHAPE
        return None

    return validate_reply


def expect_arrays(
    check_range: RangeCheck,
    shapes: Shapes | Callable[[ReplyContext], Shapes] | None = None,
    dtype: type = np.int64,
    *,
    is_range_exact: bool = False,
) -> ReplyValidator:
    """Return a validator for a reply of finite numeric arrays.

    Without `shapes`, a sum keeps the replies whose shapes the majority of sites send. Privacy noise
    can exceed any range, so noisy replies are checked only for magnitude, unless `is_range_exact`.
    """

    def validate_reply(reply: Section, context: ReplyContext) -> ReplyFault | None:
        arrays = reply.arrays
        expected = shapes(context) if callable(shapes) else shapes
        if fault := (expected and check_shapes(arrays, expected, dtype)) or check_finite(arrays):
            return fault
        if is_range_exact or not context.reported_counts.is_noisy:
            return check_range(arrays, context)
        magnitudes = (np.abs(values / 1.0).max(initial=0) for values in arrays.values())
        return ReplyFault.OUT_OF_RANGE if max(magnitudes, default=0) > MAX_ROW_COUNT else None

    return validate_reply


def limit_counts(split: Split | None = None, *, per_histogram: bool = False) -> RangeCheck:
    """Return a range check for arrays that count each row of `split` at most once."""
    return lambda arrays, context: check_counts(arrays, context.get_row_limit(split), per_histogram)


def limit_sums(max_magnitude: float, split: Split | None = None) -> RangeCheck:
    """Return a range check for sums over the rows of `split`, of terms within ±`max_magnitude`."""

    def check_sums(arrays: Arrays, context: ReplyContext) -> ReplyFault | None:
        limit = max_magnitude * context.get_row_limit(split)
        is_in_range = all(((-limit <= sums) & (sums <= limit)).all() for sums in arrays.values())
        return None if is_in_range else ReplyFault.OUT_OF_RANGE

    return check_sums


def limit_to_max_row_count(arrays: Arrays, context: ReplyContext) -> ReplyFault | None:
    """A range check for counts that the site's reported row count does not bound."""
    return check_counts(arrays, MAX_ROW_COUNT)


def check_counts(arrays: Arrays, row_limit: int, per_histogram: bool = False) -> ReplyFault | None:
    """Check that each array, or each slice along its first axis, sums to at most `row_limit`."""
    for counts in arrays.values():
        if counts.min(initial=0) < 0 or counts.max(initial=0) > row_limit:
            return ReplyFault.OUT_OF_RANGE
        totals = counts.sum(axis=tuple(range(per_histogram, counts.ndim)), dtype=np.float64)
        if totals.max(initial=0) > row_limit:
            return ReplyFault.OUT_OF_RANGE
    return None


def check_shapes(arrays: Arrays, shapes: Shapes, dtype: type) -> ReplyFault | None:
    is_valid = arrays.keys() == shapes.keys() and all(
        values.shape == shapes[name] and values.dtype == dtype for name, values in arrays.items()
    )
    return None if is_valid else ReplyFault.INVALID_SHAPE


def check_finite(arrays: Arrays) -> ReplyFault | None:
    if any(values.dtype.kind not in "iuf" for values in arrays.values()):
        return ReplyFault.INVALID_SHAPE
    is_finite = all(np.isfinite(values).all() for values in arrays.values())
    return None if is_finite else ReplyFault.NOT_FINITE


def get_signature(arrays: Arrays) -> Signature:
    """Return the arrays' names, shapes and dtypes in a hashable form."""
    return tuple(sorted((name, values.shape, values.dtype.str) for name, values in arrays.items()))
