"""Large flow logs, with the fields that real ones have."""

import numpy as np
import polars as pl

from vedette.durations import DAY
from vedette.traffic import synthetic
from vedette.traffic.logs.reader import open_flows

START_TIME = 1767571200.0
HOST_COUNT = 100
SLOW_BEACON_ADDRESSES = [f"198.18.{index}.1" for index in range(100)]


def generate_busy_day(seed, with_attacks):
    rng = np.random.default_rng(seed)
    parts = [synthetic.generate_benign_day(rng, "10.1.0", START_TIME, HOST_COUNT)]
    if with_attacks:
        parts += [
            synthetic.generate_host_scan(rng, START_TIME + 30_000, "10.1.0.14"),
            synthetic.generate_flood(rng, START_TIME + 50_000, "10.1.0.2"),
            synthetic.generate_implant_traffic(
                rng, START_TIME + 60_000, "10.1.0.15", "203.0.113.66"
            ),
        ]
    return synthetic.merge_by_end_time(parts).with_columns(
        uid="C" + pl.int_range(pl.len()).hash().cast(pl.String).str.head(17),
        service=pl.col("dest_port").replace_strict({53: "dns", 443: "ssl"}, default=None),
        history=pl.when(ip_proto=17).then(pl.lit("Dd")).otherwise(pl.lit("ShADadFf")),
        local_orig=pl.col("src_ip").str.starts_with("10."),
        local_resp=pl.col("dest_ip").str.starts_with("10."),
    )


def overlay_logs(paths):
    """Return the first day of each log's TCP and UDP flows, all moved to `START_TIME`."""
    logs = (pl.concat(open_flows(path).iter_batches()) for path in paths)
    return synthetic.merge_by_end_time(
        [
            flows.with_columns(pl.col("ts") - pl.col("ts").min() + START_TIME).filter(
                pl.col("ts") < START_TIME + DAY, pl.col("ip_proto").is_in([6, 17])
            )
            for flows in logs
        ]
    )


def repeat_day(day, day_count):
    return (day.with_columns(pl.col("ts") + day_index * DAY) for day_index in range(day_count))


def generate_unique_host_flows(flow_count, batch_size=100_000):
    """Yield batches of flows from unique sources: half flood one host, half contact new ones."""
    template = synthetic.create_flows(
        START_TIME + np.arange(batch_size) / 1000, 300, 900, dest_port=443
    )
    for first in range(0, flow_count, batch_size):
        flow_index = pl.int_range(first, first + batch_size)
        host = _format_low_octets(flow_index)
        is_flood = flow_index % 2 == 0
        yield template.with_columns(
            pl.col("ts") + first / 1000,
            src_ip="10." + host,
            dest_ip=pl.when(is_flood).then(pl.lit("192.168.0.2")).otherwise("11." + host),
            resp_pkts=pl.when(is_flood).then(0).otherwise("resp_pkts"),
        )


def _format_low_octets(index):
    return pl.format("{}.{}.{}", index // 65536, index // 256 % 256, index % 256)


def _list_addresses(first_octet, count):
    index = pl.int_range(count)  # The sum below skips broadcast addresses.
    return pl.select(f"{first_octet}." + _format_low_octets(index + index // 255)).to_series()


def generate_large_site_day(host_count, flow_count, batch_count=288):
    """Yield batches of browsing, and hourly beacons with 30% jitter to `SLOW_BEACON_ADDRESSES`.

    Each host contacts 100 servers at random times. It shares half of them with 24 other hosts, and
    half with none. So no channel is popular enough to be ignored.
    """
    rng = np.random.default_rng(0)
    hosts, servers = _list_addresses(10, host_count), _list_addresses(11, 52 * host_count)
    beacons = pl.concat(
        synthetic.create_flows(
            START_TIME + 3600 * (rng.uniform(-1, 0) + rng.uniform(0.7, 1.3, 24).cumsum()),
            *(300, 900),
            src_ip=hosts[index],
            dest_ip=address,
            dest_port=443,
        )
        for index, address in enumerate(SLOW_BEACON_ADDRESSES)
    )
    size, seconds = flow_count // batch_count, DAY / batch_count
    for start_time in START_TIME + seconds * np.arange(batch_count):
        sources = rng.integers(host_count, size=size)
        choices = rng.integers(100, size=size)
        shared = 50 * host_count + (2 * sources + 1237 * choices) % (2 * host_count)
        destinations = np.where(choices < 50, 50 * sources + choices, shared)
        browsing = synthetic.create_flows(
            start_time + np.sort(rng.uniform(0, seconds, size)),
            *(rng.integers(300, 3000, size), rng.integers(1000, 100_000, size)),
            src_ip=hosts[sources],
            dest_ip=servers[destinations],
            dest_port=443,
        )
        calls = beacons.filter(pl.col("ts").is_between(start_time, start_time + seconds, "left"))
        yield synthetic.merge_by_end_time([browsing, calls])


def write_eve_log(batches, path):
    def format_timestamp(seconds):
        return (seconds * 1e6).cast(pl.Datetime("us")).dt.strftime("%Y-%m-%dT%H:%M:%S%.6f+0000")

    def select_tcp_flags(established, unanswered):
        return pl.when(conn_state="S0").then(pl.lit(unanswered)).otherwise(pl.lit(established))

    end = format_timestamp(pl.col("ts") + pl.col("duration"))
    flow = pl.struct(
        pkts_toserver="orig_pkts",
        pkts_toclient="resp_pkts",
        bytes_toserver=pl.col("orig_ip_bytes") + 14 * pl.col("orig_pkts"),
        bytes_toclient=pl.col("resp_ip_bytes") + 14 * pl.col("resp_pkts"),
        start=format_timestamp(pl.col("ts")),
        end=end,
        age=pl.col("duration").cast(int),
        state=pl.lit("closed"),
        reason=pl.lit("timeout"),
        alerted=False,
    )
    tcp = pl.struct(
        tcp_flags=select_tcp_flags("1b", "02"),
        tcp_flags_ts=select_tcp_flags("1b", "02"),
        tcp_flags_tc=select_tcp_flags("1b", "00"),
        **dict.fromkeys(("syn", "fin", "psh", "ack"), True),
        state=pl.lit("closed"),
    )
    with path.open("wb") as stream:
        for batch in batches:
            batch.select(
                timestamp=end,
                flow_id=pl.col("uid").hash() % 2**51,
                in_iface=pl.lit("eth0"),
                event_type=pl.lit("flow"),
                **{name: name for name in ("src_ip", "src_port", "dest_ip", "dest_port")},
                proto=pl.col("ip_proto").replace_strict({6: "TCP", 17: "UDP"}),
                app_proto=pl.col("service").fill_null("failed"),
                flow=flow,
                tcp=pl.when(ip_proto=6).then(tcp),
            ).write_ndjson(stream)


def serialize_nfdump_csv(flows):
    """Return `flows` as unidirectional nfdump CSV records, with a header."""
    start = (pl.col("ts") * 1e3).cast(pl.Datetime("ms")).dt.strftime("%Y-%m-%d %H:%M:%S%.3f")
    names = {"proto": "ip_proto", "srcAddr": "src_ip", "srcPort": "src_port", "dstAddr": "dest_ip"}
    names |= {"dstPort": "dest_port", "packets": "orig_pkts", "bytes": "orig_ip_bytes"}
    return flows.select(firstSeen=start, duration="duration", **names, flows=1).write_csv().encode()
