"""Thread pool helpers for functions that release the GIL: NumPy, polars and the kernels."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import polars as pl

MIN_PARALLEL_ROW_COUNT = 50_000
"""With fewer rows, dispatching to a thread takes longer than the work itself."""

CHUNK_ROW_COUNT = 16_384
_MAX_THREAD_COUNT = 8


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    row_count: int = MIN_PARALLEL_ROW_COUNT,
    max_thread_count: int = _MAX_THREAD_COUNT,
) -> Iterator[Result]:
    """Like `map`, but in a thread pool if `items` cover a large enough `row_count`.

    Reads ahead by one item per thread, so memory is bounded for any number of items.
    """
    thread_count = min(pl.thread_pool_size(), max_thread_count)
    if row_count < MIN_PARALLEL_ROW_COUNT or thread_count == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=thread_count)


def run_in_threads[Item](
    function: Callable[[Item], None], items: Iterable[Item], row_count: int
) -> None:
    """Like `map_in_threads`, for a function that writes its result in place."""
    for _ in map_in_threads(function, items, row_count):
        pass


def get_chunk_slices(row_count: int) -> list[slice]:
    """Return at least one slice, each of few enough rows to stay in the CPU cache."""
    starts = range(0, max(row_count, 1), CHUNK_ROW_COUNT)
    return [slice(start, start + CHUNK_ROW_COUNT) for start in starts]


def resolve_thread_count(requested: int) -> int:
    """Return `requested`, or the number of cores if it is 0."""
    return requested or os.cpu_count() or 1
