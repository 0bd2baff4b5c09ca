"""What compiling a kernel prints, its builtins, and how often a subroutine is compiled."""

import sys

import numba
import numpy as np
import pytest

from vedette.kernels import jit
from vedette.kernels.compiler import KernelCompiler
from vedette.kernels.records import copy_record


@jit.inline_subroutine
def add_offset(value, offset):
    return value + offset


def copy_and_add(rows):
    copy_record(rows[1], rows[0])
    return add_offset(rows[1].count, 1) + add_offset(rows[1].count, 20)


def test_record_copy_is_exact_and_constants_share_a_specialization():
    rows = np.zeros(3, np.dtype([("count", "i8"), ("values", "f4", 48), ("flag", "?")], align=True))
    rows[0] = 100, np.arange(48), True
    assert numba.njit(copy_and_add)(rows) == 221
    assert (rows[1] == rows[0], rows[2].tobytes()) == (True, bytes(rows.itemsize))
    assert len(add_offset.signatures) == 1


def apply_builtins(count, value):
    return min(count, value), max(value, count, 1), min((count, 2)), max(0.5, np.nan), int(value)


def test_replaced_builtins_match_python():
    dispatcher = numba.njit(pipeline_class=KernelCompiler)(apply_builtins)
    for arguments in (3, -2.5), (-4, 7.9), (0, 0.25):
        assert dispatcher(*arguments) == apply_builtins(*arguments)


@pytest.mark.parametrize(("is_terminal", "expected_count"), [(True, 1), (False, 0)])
def test_cache_misses_are_announced_once(monkeypatch, caplog, is_terminal, expected_count):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    jit._announce_compilation.cache_clear()
    dispatcher = jit.kernel(copy_and_add)
    for signature in ("first", "second"):
        assert dispatcher._cache.load_overload(signature, dispatcher.targetctx) is None
    assert len(caplog.records) == expected_count
