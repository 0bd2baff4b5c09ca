"""Kernel operations on UTF-8 text that read many bytes at once.

None is bounds-checked, so the text must come from `pad_text`. Words are little-endian.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from vedette.kernels.hashing import mix_bits
from vedette.kernels.jit import inline_subroutine
from vedette.kernels.simd import call_llvm_intrinsic, emit_splat
from vedette.section import Array

MASK_BYTES = 64
"""The bytes that one `match_` operation compares."""

WORD_BYTES = 8
LINE_FEED = ord("\n")

_WORD = ir.IntType(64)
_PREFIX_MASKS = np.array([256**length - 1 for length in range(WORD_BYTES + 1)], np.uint64)


def pad_text(text: bytes) -> Array:
    """Return complete lines, followed by `MASK_BYTES` zeros."""
    suffix = bytes(MASK_BYTES) if text.endswith(b"\n") else b"\n" + bytes(MASK_BYTES)
    return np.frombuffer(text + suffix, np.uint8)


@inline_subroutine
def load_prefix(text: Array, offset: int, length: int) -> np.uint64:
    """Return up to the first 8 of the `length` bytes at `offset`."""
    mask = _PREFIX_MASKS[np.uint64(min(length, WORD_BYTES))]
    return np.uint64(load_word(text, offset) & mask)


@inline_subroutine
def hash_slice(text: Array, offset: int, length: int) -> np.uint64:
    """Hash the first and the last 8 bytes."""
    suffix = load_prefix(text, offset + max(length - WORD_BYTES, 0), length)
    return np.uint64(mix_bits(load_prefix(text, offset, length) * np.uint64(31) + suffix))


@inline_subroutine
def are_slices_equal(
    text: Array, offset: int, other: Array, other_offset: int, length: int
) -> bool:
    while length > WORD_BYTES:
        length -= WORD_BYTES
        if load_word(text, offset + length) != load_word(other, other_offset + length):
            return False
    return bool(load_prefix(text, offset, length) == load_prefix(other, other_offset, length))


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """Return a pointer into the array `arguments[0]`, at the offset `arguments[1]`."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), pointee.as_pointer())


def _define_load_word(_: Any, text: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, arguments, _WORD), align=1)

    return types.uint64(text, types.int64), emit


def _define_store_word(_: Any, text: Any, offset: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, signature, arguments, _WORD)
        builder.store(arguments[2], address, align=1)
        return context.get_dummy_value()

    return types.void(text, types.int64, types.uint64), emit


def _define_trailing_zero_count(_: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_llvm_intrinsic(builder, "llvm.cttz.i64", _WORD, *arguments, ir.IntType(1)(0))

    return types.int64(types.uint64), emit


def _create_matcher(comparison: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bytes_ = emit_splat(builder, arguments[2], MASK_BYTES)
        address = _emit_address(context, builder, signature, arguments, bytes_.type)
        matches = builder.icmp_unsigned(comparison, builder.load(address, align=1), bytes_)
        return builder.bitcast(matches, _WORD)

    def define_matcher(_: Any, text: Any, offset: Any, byte: Any) -> Any:
        return types.uint64(text, types.int64, types.uint8), emit

    return intrinsic(define_matcher)


if TYPE_CHECKING:

    def load_word(text: Array, offset: int) -> np.uint64:
        """Return the 8 bytes at `offset`."""

    def store_word(text: Array, offset: int, word: np.uint64) -> None:
        """Overwrite the 8 bytes at `offset`."""

    def count_trailing_zeros(mask: np.uint64) -> int:
        """Return the index of the lowest set bit, or 64."""

    def match_equal(text: Array, offset: int, byte: int) -> np.uint64:
        """Return a bit for each of `MASK_BYTES` bytes at `offset`, set if it equals `byte`."""

    def match_below(text: Array, offset: int, byte: int) -> np.uint64:
        """Like `match_equal`, for the bytes that are less than `byte`."""

else:
    load_word, store_word = intrinsic(_define_load_word), intrinsic(_define_store_word)
    count_trailing_zeros = intrinsic(_define_trailing_zero_count)
    match_equal, match_below = _create_matcher("=="), _create_matcher("<")
