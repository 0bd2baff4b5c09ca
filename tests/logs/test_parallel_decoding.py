"""Several threads decode what one thread does."""

from collections import Counter

import polars as pl
import pytest
from assertions import raises_error
from logs.log_builders import ZEEK_HEADER, format_eve_line, format_zeek_line
from logs.sensor_builders import create_connections, format_dns_log

from vedette.errors import ErrorCode, InputError
from vedette.traffic.logs.parallel_decoding import decode_blocks
from vedette.traffic.logs.protocols import LOG_TYPES
from vedette.traffic.logs.sensor_decoder import SensorDecoder

LINES = [format_zeek_line(port) for port in range(1, 7)]
UNDATED_LINES = [format_zeek_line(port, ts=f"{port}.5") for port in range(1, 10)]
RENAMED_HEADER = ZEEK_HEADER.replace("orig_pkts", "unused")
BLOCKS = {
    "malformed lines": [ZEEK_HEADER, *(f"{line}corrupt\n" for line in LINES)],
    "changed header": [ZEEK_HEADER, *LINES, RENAMED_HEADER, *LINES, ZEEK_HEADER, *LINES],
    "other log": [ZEEK_HEADER, *LINES, *format_dns_log(create_connections(4)).splitlines(True)],
    "times in 1970": [ZEEK_HEADER, *LINES, *UNDATED_LINES],
    "split lines": [ZEEK_HEADER, *(part for line in LINES for part in (line[:30], line[30:]))],
    "eve": [*map(format_eve_line, range(1, 5)), "{corrupt\n", format_eve_line(5)],
}


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(pl, "thread_pool_size", lambda: 3)


def create_decoder(malformed_counts=None):
    return SensorDecoder(
        Counter() if malformed_counts is None else malformed_counts, LOG_TYPES.values()
    )


@pytest.mark.parametrize("name", BLOCKS)
def test_records_counts_and_warnings_are_independent_of_the_thread_count(name, monkeypatch, caplog):
    def decode_log():
        caplog.clear()
        decoder = create_decoder(malformed_counts := Counter())
        batches = decode_blocks(decoder, map(str.encode, BLOCKS[name]), "log")
        records = [(batch.log_name, batch.rows.rows()) for batch in batches]
        return records, malformed_counts, decoder.state, caplog.messages

    parallel_result = decode_log()
    monkeypatch.setattr(pl, "thread_pool_size", lambda: 1)
    assert parallel_result == decode_log()


def test_regular_blocks_are_decoded_only_by_forks(monkeypatch):
    decoder = create_decoder()
    batches = decode_blocks(decoder, map(str.encode, [ZEEK_HEADER + LINES[0], *LINES]), "log")
    next(batches)
    monkeypatch.setattr(decoder, "feed_bytes", None)
    assert [batch.rows["src_port"].item() for batch in batches] == list(range(1, 7))


def test_read_error_is_raised_after_the_blocks_before_it():
    def iter_blocks():
        yield from map(str.encode, [ZEEK_HEADER, *LINES])
        raise InputError("corrupt", ErrorCode.UNREADABLE_FILE)

    batches = []
    with raises_error(ErrorCode.UNREADABLE_FILE):
        batches.extend(decode_blocks(create_decoder(), iter_blocks(), "log"))
    assert len(batches) == len(LINES)
