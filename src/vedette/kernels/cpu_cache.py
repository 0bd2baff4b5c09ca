"""Prefetching of memory into the CPU's cache."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from vedette.kernels.jit import inline_subroutine
from vedette.kernels.simd import call_llvm_intrinsic
from vedette.section import Array

_CACHE_LINE_BYTES = 64


@inline_subroutine
def prefetch_rows(array: Array, first_row: int, row_count: int) -> None:
    """Prefetch a slice of the first axis of a contiguous `array`. It may be out of bounds."""
    address = np.int64(array.ctypes.data) + first_row * array.strides[0]
    end_address = address + row_count * array.strides[0]
    for line_address in range(address & -_CACHE_LINE_BYTES, end_address, _CACHE_LINE_BYTES):
        _prefetch_address(line_address)


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch_address(_typing_context: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        hints = map(ir.IntType(32), (1, 3, 1))  # For writing, maximum locality, data cache.
        call_llvm_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *hints)
        return context.get_dummy_value()

    return types.void(types.intp), generate_code
