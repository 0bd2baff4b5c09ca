"""Decoding of one log's consecutive blocks on several cores."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import polars as pl

from vedette.errors import InputError
from vedette.threads import map_in_threads
from vedette.traffic.logs.sensor_decoder import RecordBatch, SensorDecoder

_MAX_THREAD_COUNT = 2
"""Each thread adds about 50 MB to the peak, because its allocator arena retains freed blocks."""

type _Task = tuple[bytes, SensorDecoder]


def decode_blocks(
    decoder: SensorDecoder, blocks: Iterator[bytes], source_name: str
) -> Iterator[RecordBatch]:
    """Yield exactly what `decoder` would for each of `blocks`, in order.

    A fork of `decoder` decodes each block, on the assumption that its context is constant. The
    rare block for which that is false, such as one near a changed header, is decoded again.
    """
    read_error = None

    def iter_tasks() -> Iterator[_Task]:
        nonlocal read_error
        try:
            yield from ((block, decoder.create_fork()) for block in blocks)
        except InputError as error:  # Deferred, or the blocks in progress would be lost.
            read_error = error

    # The first block sets the format and the header.
    for block in islice(blocks, 1 if pl.thread_pool_size() > 1 else None):
        yield from decoder.feed_bytes(block, source_name)
    results = map_in_threads(_try_decode_block, iter_tasks(), max_thread_count=_MAX_THREAD_COUNT)
    for (block, fork), batches in results:
        if batches is None or not decoder.try_merge_fork(fork):
            batches = decoder.feed_bytes(block, source_name)
        yield from batches
    if read_error:
        raise read_error


def _try_decode_block(task: _Task) -> tuple[_Task, list[RecordBatch] | None]:
    """Return `task`, and its batches unless the block is invalid or changes the context."""
    block, fork = task
    context = fork.get_context()
    with suppress(InputError):
        batches = fork.feed_bytes(block, "")
        if fork.get_context() == context:
            return task, batches
    return task, None
