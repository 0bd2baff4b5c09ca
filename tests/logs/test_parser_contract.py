"""The contract of every parser in `LOG_PARSERS`."""

import json
import lzma
import random
from collections import Counter

import polars as pl
import pytest
from logs.log_builders import START_TIME, build_flow_log, read_flow_frame

from vedette.traffic.logs.decoder import LogDecoder
from vedette.traffic.logs.follower import follow_log
from vedette.traffic.logs.reader import is_flow_source, open_flows
from vedette.traffic.logs.reassembly import ConnectionReassembler
from vedette.traffic.logs.registry import LOG_PARSERS
from vedette.traffic.logs.schema import FLOW_SCHEMA
from vedette.traffic.logs.zeek import write_conn_log

pytestmark = pytest.mark.parametrize("log_format", LOG_PARSERS)
PORTS = range(2000, 2012)


@pytest.fixture
def log_path(tmp_path, log_format):
    (tmp_path / "log").write_bytes(build_flow_log(PORTS, log_format))
    return tmp_path / "log"


def decode_blocks(blocks):
    """Use a new decoder for each block, so that the serialized state is tested too."""
    malformed_counts = Counter()
    state = None
    batches = []
    for block in [*blocks, None]:
        decoder = LogDecoder(malformed_counts, state)
        batches.append(decoder.feed_bytes(block or b"", "log", is_final=block is None))
        state = json.loads(json.dumps(decoder.state))
    reassembler = ConnectionReassembler()
    return pl.concat([*map(reassembler.add_flows, batches), reassembler.flush()]), malformed_counts


def test_parser_yields_expected_flows(log_path, log_format):
    flows = read_flow_frame(log_path)
    assert is_flow_source(log_path)
    assert (open_flows(log_path).log_format, flows.schema) == (
        LOG_PARSERS[log_format].log_format,
        FLOW_SCHEMA,
    )
    assert [row[:12] for row in flows.rows()] == [
        (START_TIME, 0, "10.0.0.1", port, "10.0.0.2", 80, 6, "REJ", 1, 1, 60, 40) for port in PORTS
    ]


def test_compressed_followed_and_rewritten_logs_are_equal(log_path, tmp_path):
    flows = read_flow_frame(log_path)
    assert next(update for update in follow_log(log_path) if len(update.flows)).flows.equals(flows)
    assert write_conn_log([flows], tmp_path / "conn.log") == len(flows)
    log_path.write_bytes(lzma.compress(log_path.read_bytes().replace(b"\n", b"\r\n")))
    assert read_flow_frame(log_path).equals(flows)
    assert read_flow_frame(tmp_path / "conn.log").equals(flows)


def test_carriage_returns_alone_end_lines(log_path):
    flows = read_flow_frame(log_path)
    log_path.write_bytes(log_path.read_bytes().replace(b"\n", b"\r"))
    assert read_flow_frame(log_path).equals(flows)


@pytest.mark.parametrize("seed", range(4))
def test_only_corrupt_lines_are_skipped_at_any_block_boundary(log_format, seed):
    rng = random.Random(seed)
    sample_line = build_flow_log([9], log_format).splitlines()[-1]
    lines = build_flow_log(PORTS, log_format).splitlines()
    for _ in range(3):
        noise = rng.choice([b"", b"\xff\0", b'"\t,', b"\x1f\x8b"])
        lines.insert(rng.randrange(4, len(lines)), sample_line[: rng.randrange(2, 40)] + noise)
    text = b"\n".join(lines)
    offsets = sorted(rng.sample(range(len(text)), 6))
    for blocks in (
        [text],
        [text[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)],
    ):
        flows, malformed_counts = decode_blocks(blocks)
        assert (flows["src_port"].to_list(), malformed_counts.total()) == (list(PORTS), 3)
