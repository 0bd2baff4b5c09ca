"""Limits on compression ratio, flow count and JSON nesting in flow sources."""

import bz2
import gzip
import io
import lzma
import random
import sys
from compression import zstd
from functools import partial
from itertools import islice

import pytest
from capture.packet_builders import add_timestamps, build_ip_packet, build_pcap, build_udp_datagram
from logs.log_builders import (
    RECORD_FORMATTERS,
    build_flow_log,
    format_eve_line,
    format_zeek_line,
    read_flow_frame,
)

from vedette.errors import InputError
from vedette.io import streams
from vedette.traffic.logs.label_rules import read_label_rules
from vedette.traffic.logs.reader import open_flows
from vedette.traffic.logs.tail import FilePosition, FileTailer

MEBIBYTE = 1 << 20
COMPRESSORS = [gzip.compress, partial(lzma.compress, preset=1), zstd.compress, bz2.compress]


@pytest.fixture
def low_exemption(monkeypatch):
    """Apply the ratio limit to small files too."""
    monkeypatch.setattr(streams, "_RATIO_EXEMPT_BYTES", MEBIBYTE // 2)


def test_twenty_million_identical_flows_are_rejected_early(tmp_path):
    frame = zstd.compress(format_zeek_line(1).encode() * 200_000)
    (path := tmp_path / "conn.log.zst").write_bytes(
        zstd.compress(build_flow_log([1])) + frame * 100
    )
    batch_sizes = []
    with pytest.raises(InputError, match=r"conn\.log\.zst.*\b500\b"):
        batch_sizes.extend(map(len, open_flows(path).iter_batches()))
    assert sum(batch_sizes) < 1_000_000


@pytest.mark.usefixtures("low_exemption")
@pytest.mark.parametrize("compress", COMPRESSORS)
def test_every_reader_limits_every_compression_format(tmp_path, monkeypatch, compress):
    content = compress(format_eve_line(1).encode() + b" " * (8 * MEBIBYTE))
    (path := tmp_path / "eve.json").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    for read_source in (
        read_flow_frame,
        read_label_rules,
        lambda file: list(islice(FileTailer(file, FilePosition()), 4)),
    ):
        with pytest.raises(InputError, match=r"eve\.json.*\b500\b"):
            read_source(path)
    with pytest.raises(InputError, match=r"standard input.*\b500\b"):
        read_flow_frame("-")


@pytest.mark.usefixtures("low_exemption")
@pytest.mark.parametrize("compress", COMPRESSORS)
def test_repetitive_port_scan_is_within_ratio_limit(tmp_path, compress):
    # A synthetic scan: sequential ports, one flow per 250 µs with 20 µs of jitter.
    rng = random.Random(0)
    lines = (
        format_eve_line(port).replace(".000000", f".{250 * port + rng.randrange(20):06}")
        for port in range(4000)
    )
    (path := tmp_path / "eve.json").write_bytes(compress("".join(lines).encode()))
    assert read_flow_frame(path)["src_port"].to_list() == list(range(4000))


@pytest.mark.usefixtures("low_exemption")
def test_captures_have_a_higher_ratio_limit(tmp_path):
    packet = build_ip_packet(17, build_udp_datagram() + bytes(9000))
    path = tmp_path / "throughput.pcap.zst"
    capture = build_pcap(add_timestamps(*[packet] * 1000))
    assert len(capture) > 500 * path.write_bytes(zstd.compress(capture))
    assert read_flow_frame(path)["orig_pkts"].sum() == 1000
    path.write_bytes(zstd.compress(build_pcap([(0, packet)] * 2000)))
    with pytest.raises(InputError, match="5,000"):
        read_flow_frame(path)


@pytest.mark.parametrize("log_format", ["eve", "zeek-json", "nfdump-json"])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_deeply_nested_line_is_skipped(tmp_path, log_format, opening, closing):
    nested = f'{{"event_type":"flow","a":{opening * 200_000}1{closing * 200_000}}}\n'
    (path := tmp_path / "log").write_text(
        RECORD_FORMATTERS[log_format](1001) + nested + RECORD_FORMATTERS[log_format](1002)
    )
    flow_log = open_flows(path)
    assert [port for batch in flow_log.iter_batches() for port in batch["src_port"]] == [1001, 1002]
    assert flow_log.malformed_counts.total() == 1
