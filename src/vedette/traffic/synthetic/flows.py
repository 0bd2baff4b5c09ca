"""Generators of flows without protocol events, as a flow-only sensor records them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.random import Generator

from vedette.durations import DAY
from vedette.section import Array
from vedette.traffic.logs.schema import FLOW_SCHEMA

_HEADER_BYTES = 40
_MAX_PAYLOAD_BYTES = 1400
_INTERNET_PREFIX = "198.18"
"""Ranges that are reserved for documentation and benchmarks represent the Internet."""


def create_flows(
    start_times: Array, sent_bytes: Any = 0, received_bytes: Any = 0, **fields: Any
) -> pl.DataFrame:
    """Return flow records with these payload sizes. `fields` override the defaults of a TCP flow.

    Each value is a scalar or has one element per flow.
    """
    columns: dict[str, Any] = {
        "ts": start_times,
        "src_port": 32768 + (start_times * 997).astype(int) % 28000,
        "ip_proto": 6,
        "duration": 0.0,
        "conn_state": "SF",
    }
    is_answered = np.asarray(fields.get("conn_state", "SF")) != "S0"
    sides = ("orig", sent_bytes, True), ("resp", received_bytes, is_answered)
    for side, byte_counts, is_active in sides:
        payload_bytes = np.asarray(byte_counts, np.int64) * is_active
        packet_counts = 1 + 4 * (payload_bytes > 0) + payload_bytes // _MAX_PAYLOAD_BYTES
        packet_counts = packet_counts * is_active
        columns[f"{side}_bytes"] = payload_bytes
        columns[f"{side}_pkts"] = packet_counts
        columns[f"{side}_ip_bytes"] = payload_bytes + _HEADER_BYTES * packet_counts
    return create_frame(FLOW_SCHEMA, len(start_times), columns | fields)


def create_frame(schema: pl.Schema, row_count: int, columns: Mapping[str, Any]) -> pl.DataFrame:
    """Return `columns` with `schema`. A scalar is repeated, and an omitted column is null."""

    def create_column(name: str, values: Any) -> pl.Series:
        is_sequence = isinstance(values, pl.Series | list) or np.ndim(values)
        column = pl.Series(name, values if is_sequence else [np.asarray(values).item()])
        column = column.cast(schema[name])
        return column.new_from_index(0, row_count) if len(column) == 1 else column

    return pl.DataFrame([create_column(name, columns.get(name)) for name in schema])


def merge_by_end_time(batches: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `batches` in the order in which a sensor would log their flows."""
    return pl.concat(batches).sort(pl.col("ts") + pl.col("duration"), maintain_order=True)


def generate_benign_day(
    rng: Generator, network_prefix: str, start_time: float, host_count: int = 12
) -> pl.DataFrame:
    """Generate a day of web, DNS, SMB and NTP traffic in the /24 with `network_prefix`."""
    clients = np.array([f"{network_prefix}.{host}" for host in range(10, 10 + host_count)])
    server = f"{network_prefix}.2"

    def generate_requests(
        flow_count: int, medians: tuple[float, float, float], **fields: Any
    ) -> pl.DataFrame:
        """`medians` are of the bytes sent, the bytes received and the duration."""
        times = start_time + DAY * rng.beta(2, 2, flow_count)
        sent, received, durations = rng.lognormal(np.log(medians), 1.0, (flow_count, 3)).T
        probabilities = [0.99, 0.01, 0] if fields.get("ip_proto") else [0.91, 0.01, 0.08]
        states = rng.choice(["SF", "S0", "RSTO"], flow_count, p=probabilities)
        sources = rng.choice(clients, flow_count)
        return create_flows(
            times, sent, received, duration=durations, conn_state=states, src_ip=sources, **fields
        )

    web_flow_count = 700 * host_count
    ranks = rng.zipf(1.4, web_flow_count) % 5000
    web_servers = [f"{_INTERNET_PREFIX}.{rank // 250}.{rank % 250 + 1}" for rank in ranks]
    web_ports = rng.choice([443] * 9 + [80], web_flow_count)
    dns = {"dest_ip": server, "dest_port": 53, "ip_proto": 17}
    batches = [
        generate_requests(
            web_flow_count, (1500, 30_000, 2), dest_ip=web_servers, dest_port=web_ports
        ),
        generate_requests(400 * host_count, (40, 110, 0.02), **dns),
        generate_requests(30 * host_count, (4000, 60_000, 10), dest_ip=server, dest_port=445),
    ]
    for client in clients:
        times = start_time + np.arange(rng.uniform(0, 1024), DAY, 1024)
        batches.append(
            create_flows(times, 48, 48, src_ip=client, dest_ip=server, dest_port=123, ip_proto=17)
        )
    return merge_by_end_time(batches)


def generate_port_scan(
    rng: Generator, start_time: float, source: str, target: str, port_count: int = 1000
) -> pl.DataFrame:
    """Generate rejected connections to 50 ports a second."""
    times = start_time + np.sort(rng.uniform(0, port_count / 50, port_count))
    ports = rng.permutation(port_count) + 1
    return create_flows(times, conn_state="REJ", src_ip=source, dest_ip=target, dest_port=ports)


def generate_host_scan(
    rng: Generator, start_time: float, source: str, host_count: int = 5000
) -> pl.DataFrame:
    """Generate unanswered connections to port 445 of 20 hosts a second."""
    times = start_time + np.sort(rng.uniform(0, host_count / 20, host_count))
    targets = [f"198.19.{host // 250 % 256}.{host % 250 + 1}" for host in range(host_count)]
    return create_flows(times, conn_state="S0", src_ip=source, dest_ip=targets, dest_port=445)


def generate_flood(
    rng: Generator, start_time: float, target: str, flow_count: int = 5000
) -> pl.DataFrame:
    """Generate a SYN flood from spoofed sources."""
    times = start_time + np.sort(rng.uniform(0, flow_count / 200, flow_count))
    sources = [f"198.19.{high}.{low}" for high, low in rng.integers(1, 255, (flow_count, 2))]
    return create_flows(times, conn_state="S0", src_ip=sources, dest_ip=target, dest_port=80)


def generate_brute_force(
    rng: Generator, start_time: float, source: str, target: str
) -> pl.DataFrame:
    """Generate 400 short SSH connections."""
    times = start_time + np.cumsum(rng.exponential(2, 400))
    return create_flows(
        times, 1200, 2100, duration=1.5, src_ip=source, dest_ip=target, dest_port=22
    )


def generate_beacon(
    rng: Generator,
    start_time: float,
    source: str,
    target: str,
    period_seconds: float = 60,
    jitter: float = 0.2,
) -> pl.DataFrame:
    """Generate four hours of small periodic connections to port 443."""
    flow_count = int(4 * 3600 / period_seconds)
    times = start_time + np.cumsum(period_seconds * rng.uniform(1 - jitter, 1 + jitter, flow_count))
    sent, received = rng.integers(300, 600, (2, flow_count))
    return create_flows(
        times, sent, received, duration=0.3, src_ip=source, dest_ip=target, dest_port=443
    )


def generate_slow_upload(
    rng: Generator, start_time: float, source: str, target: str
) -> pl.DataFrame:
    """Generate an upload of about 30 MB over six hours, in 60 flows at random times."""
    times = start_time + np.sort(rng.uniform(0, 6 * 3600, 60))
    sent = rng.integers(300_000, 700_000, len(times))
    return create_flows(
        times, sent, 900, duration=20.0, src_ip=source, dest_ip=target, dest_port=443
    )


def generate_implant_traffic(
    rng: Generator, start_time: float, source: str, target: str, flow_count: int = 40
) -> pl.DataFrame:
    """Generate irregular connections within every baseline, which only a classifier detects."""
    times = start_time + np.sort(rng.uniform(0, 3 * 3600, flow_count))
    sent = rng.integers(150, 260, flow_count)
    received = rng.integers(20, 60, flow_count)
    durations = rng.uniform(25, 35, flow_count)
    fields = {"src_ip": source, "dest_ip": target, "dest_port": 443, "conn_state": "RSTO"}
    return create_flows(times, sent, received, duration=durations, **fields)
