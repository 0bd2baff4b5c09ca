"""Reading of a compressed log up to its truncation, as after a crash or an interrupted copy."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from io import BufferedIOBase, BufferedReader

from vedette.io.streams import READ_ERRORS, is_truncation_error
from vedette.progress import logger


def read_until_truncation(stream: BufferedIOBase, byte_count: int) -> tuple[bytes, bool]:
    """Return up to `byte_count` bytes, and whether `stream` is truncated after them.

    A decompressor's `read` would discard these bytes.
    """
    blocks = []
    try:
        while byte_count and (block := stream.read1(byte_count)):
            blocks.append(block)
            byte_count -= len(block)
    except READ_ERRORS as error:
        if not is_truncation_error(error):
            raise
        return b"".join(blocks), True
    return b"".join(blocks), False


def iter_log_blocks(
    stream: BufferedIOBase, name: str, block_size: int, malformed_counts: Counter[str]
) -> Iterator[bytes]:
    """Yield the rest of `stream`. If it is truncated, omit the partial last line, and warn."""
    if isinstance(stream, BufferedReader):
        read_block = partial(_read_complete_lines, stream) if stream.seekable() else stream.read1
        yield from iter(partial(read_block, block_size), b"")
        return
    partial_line = b""
    while True:
        block, is_truncated = read_until_truncation(stream, block_size)
        if end := block.rfind(b"\n") + 1:
            yield partial_line + memoryview(block)[:end]
            partial_line = b""
        partial_line += block[end:]
        if is_truncated:
            malformed_counts["line cut off"] += 1
            warn_truncated_log(name)
            return
        if partial_line and (not block or len(partial_line) >= block_size):
            yield partial_line
            partial_line = b""
        if not block:
            return


def _read_complete_lines(stream: BufferedIOBase, block_size: int) -> bytes:
    """Read `block_size` bytes and the rest of their last line, without a concatenation's copy."""
    start = stream.tell()
    stream.seek(start + block_size)
    remainder_size = len(stream.readline(block_size))
    stream.seek(start)
    return stream.read(block_size + remainder_size)


def warn_truncated_log(name: object) -> None:
    logger.warning(f"{name}: the compressed file is truncated. Using its complete records.")
