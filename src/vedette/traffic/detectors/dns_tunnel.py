"""DNS tunnels: data carried in the subdomains of one registered domain.

The statistic is the information sent, the summed length of distinct subdomains, so caching and
repeated lookups add nothing, and a slow tunnel adds up. An idle DNS beacon repeats one name
instead, so its polls are counted separately.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from vedette.durations import DAY, HOUR
from vedette.kernels.jit import kernel
from vedette.section import Array
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import (
    EventDetector,
    Evidence,
    Finding,
    Trigger,
    format_duration,
    weigh_magnitude,
    weigh_prevalence,
)
from vedette.traffic.detectors.state_table import (
    Record,
    StateTable,
    TriggerBuffer,
    advance_clock,
    combine_three,
    count_event,
    create_episode_table,
    create_state_table,
    get_entry,
    mark_seen,
    report_growth,
)
from vedette.traffic.dns_queries import DNS_PORT, DnsQueries, detect_resolver
from vedette.traffic.features.hash_table import combine_hashes
from vedette.traffic.logs.schema import UDP

_WINDOW_SECONDS = 8 * HOUR
_FINDING_BYTES, _INCIDENT_BYTES = 500.0, 5000.0
_MIN_SUBDOMAIN_COUNT = 10
_LOOKUP_TYPES = ("A", "AAAA", "HTTPS", "SVCB", "PTR", "SRV", "SOA", "NS", "DS", "DNSKEY")
"""The query types of ordinary name resolution. The others return room for data."""
_LARGE_QUERY_BYTES = 150
"""Of an IP packet. An ordinary query has about 70."""
_FLOW_INCIDENT_BYTES = 50_000.0
_FINDING_POLL_COUNT, _INCIDENT_POLL_COUNT = 12.0, 48.0
_MIN_POLL_SECONDS = 1.0
_SESSION_LABEL = r"^[0-9a-f]{6,}\."
_IDLE_ANSWER = "0.0.0.0"
_ADDRESS_LABELS, _ADDRESS_BYTES = r"^(\d{1,3}\.){4}", 4
"""A mail server looks up each sender's address in blocklists."""
_ENCODED_SUFFIX = r"\.[0-9a-f]{16,}$"
"""Given a server's address and no domain, dnscat2 puts a tag first and its data last."""


class DnsTunnelDetector(EventDetector):
    name = "dns_tunnel"

    def __init__(self) -> None:
        self.channels = create_episode_table(
            1 << 16,
            information="f8",
            subdomain_count="f8",
            total_information="f8",
            total_subdomain_count="i8",
            data_query_count="f8",
            host_count="i4",
            is_resolver="?",
        )
        self.domains = create_state_table(1 << 16, host_count="i4")
        self.seen = create_state_table(1 << 18)
        self.flow_channels = create_episode_table(1 << 12, query_bytes="f8", total_query_bytes="f8")
        self.polls = create_episode_table(1 << 12, latest_poll_time="f8")

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        if batch.queries:
            yield from self._detect_in_queries(batch.queries)
        if (
            not self.seen.counters.lookup_count
        ):  # Without a DNS log, only packet sizes show a tunnel.
            yield from self._detect_in_flows(batch)

    def _detect_in_queries(self, queries: DnsQueries) -> Iterator[Finding]:
        name = pl.col("name")
        if queries.names.values["name"].str.contains(_ENCODED_SUFFIX).any():
            tag, is_encoded = name.str.extract(r"^([^.]*)"), name.str.contains(_ENCODED_SUFFIX)
            queries = queries.replace_domains(pl.when(is_encoded).then(tag).otherwise("domain"))
        events, names, indices = queries.events, queries.names, np.flatnonzero(queries.is_unicast)
        is_address = names.evaluate_expression(name.str.contains(_ADDRESS_LABELS).fill_null(False))
        lengths = names.evaluate_expression(name.str.len_bytes() - pl.col("domain").str.len_bytes())
        is_lookup = events["query_type"].is_in(_LOOKUP_TYPES).fill_null(True).to_numpy()
        rows = queries.rows.take(indices)
        rows["value"] = np.where(is_address, _ADDRESS_BYTES, lengths)[indices]
        rows["is_marked"] = ~(is_lookup | is_address)[indices]
        tables = self.channels, self.domains, self.seen
        for trigger in self.run_kernel(
            _track_subdomains, rows, events, *tables, event_indices=indices
        ):
            yield self._create_query_finding(trigger, list(_weigh_subdomains(trigger.entry)))

        # A poll has a session identifier for a name, and gets no address to connect to.
        is_session = names.evaluate_expression(name.str.contains(_SESSION_LABEL).fill_null(False))
        rows, indices = rows[is_session[indices]], indices[is_session[indices]]
        is_idle = events["answers"][indices].list.first().eq_missing(_IDLE_ANSWER).to_numpy()
        if (is_poll := is_idle | rows["is_marked"]).any():
            for trigger in self.run_kernel(
                _track_polls, rows[is_poll], events, self.polls, event_indices=indices[is_poll]
            ):
                yield self._create_query_finding(trigger, [_weigh_polls(trigger)])

    def _create_query_finding(self, trigger: Trigger, evidence: list[Evidence]) -> Finding:
        return Finding(
            type=self.name,
            incident_key=(trigger.row.source, trigger.row.domain),
            trigger=trigger,
            evidence=evidence,
            direction="outbound",
            domain=trigger.event["domain"],
        )

    def _detect_in_flows(self, batch: EventBatch) -> Iterator[Finding]:
        rows, flows = batch.rows, batch.flows
        for trigger in self.run_kernel(_track_large_queries, rows, flows, self.flow_channels):
            channel = trigger.entry
            weight = weigh_magnitude(channel.query_bytes, _FLOW_INCIDENT_BYTES, 1.0, 2.5)
            span = format_duration(channel.last_seen - channel.first_seen)
            reason = (
                f"{channel.total_query_bytes:,.0f} bytes in DNS queries that average over "
                f"{_LARGE_QUERY_BYTES} bytes, in {span}"
            )
            yield self.create_flow_finding(
                batch, trigger, [Evidence("query_bytes", weight, reason)]
            )


def _weigh_subdomains(channel: Record) -> Iterator[Evidence]:
    yield Evidence(
        "subdomain_bytes",
        weigh_magnitude(channel.information, _INCIDENT_BYTES, 1.0, 3.0),
        f"{channel.total_subdomain_count:,} distinct subdomains "
        f"carry {channel.total_information:,.0f} bytes "
        f"in {format_duration(channel.last_seen - channel.first_seen)}",
    )
    mean_length = channel.information / channel.subdomain_count
    if channel.data_query_count > channel.subdomain_count / 2:
        yield Evidence(
            "data_record_types", 2.5, "most queries ask for TXT, NULL, MX or CNAME records"
        )
    else:
        weight = min(weigh_magnitude(mean_length, 30, 2.0, 2.5), 1.5)
        yield Evidence(
            "subdomain_length", weight, f"a subdomain has {mean_length:.0f} characters on average"
        )
    if channel.is_resolver:
        yield Evidence(
            "relayed_subdomains",
            -1.5,
            "the source is a resolver, which may be relaying a client's queries",
        )
    yield weigh_prevalence(channel.host_count)


def _weigh_polls(trigger: Trigger) -> Evidence:
    polls = trigger.entry
    return Evidence(
        "dns_poll_count",
        weigh_magnitude(polls.event_count, _INCIDENT_POLL_COUNT, 1.0, 2.0),
        f"{polls.event_count:,} queries in {format_duration(polls.last_seen - polls.first_seen)} "
        f"for {trigger.event['query']} got no usable address",
    )


@kernel
def _track_polls(rows: Array, polls: StateTable, triggers: TriggerBuffer) -> None:
    for index, row in enumerate(rows):
        entry = get_entry(polls, combine_hashes(row.source, row.query))
        if abs(row.time - entry.latest_poll_time) >= _MIN_POLL_SECONDS:  # Not a retry.
            entry.latest_poll_time = row.time
            count_event(entry, row.time, row.time)
            report_growth(triggers, index, entry, float(entry.event_count), _FINDING_POLL_COUNT)


@kernel
def _track_subdomains(
    rows: Array,
    channels: StateTable,
    triggers: TriggerBuffer,
    domains: StateTable,
    seen: StateTable,
) -> None:
    for index, row in enumerate(rows):
        is_resolver = detect_resolver(seen, row)
        key = combine_hashes(row.source, row.domain)
        domain = get_entry(domains, row.domain)
        domain.host_count += mark_seen(seen, key, row.time, 30 * DAY) and not is_resolver

        channel = get_entry(channels, key)
        decay = advance_clock(channel, row.time, _WINDOW_SECONDS)
        query = combine_three(row.source, row.query, np.uint64(1))
        is_new = mark_seen(seen, query, row.time, DAY)
        if count_event(channel, row.time, row.time):
            channel.total_information, channel.total_subdomain_count = 0, 0
        channel.total_information += is_new * row.value
        channel.total_subdomain_count += is_new
        channel.information = channel.information * decay + is_new * row.value
        channel.subdomain_count = channel.subdomain_count * decay + is_new
        channel.data_query_count = channel.data_query_count * decay + (is_new and row.is_marked)
        if channel.subdomain_count >= _MIN_SUBDOMAIN_COUNT:
            channel.host_count, channel.is_resolver = domain.host_count, is_resolver
            report_growth(triggers, index, channel, channel.information, _FINDING_BYTES)


@kernel
def _track_large_queries(flows: Array, channels: StateTable, triggers: TriggerBuffer) -> None:
    for index, flow in enumerate(flows):
        is_dns = flow.port == DNS_PORT and flow.protocol == UDP and flow.is_answered
        if not is_dns or flow.sent_bytes < _LARGE_QUERY_BYTES * max(flow.sent_packets, 1):
            continue
        channel = get_entry(channels, combine_hashes(flow.source, flow.destination))
        channel.query_bytes *= advance_clock(channel, flow.end, _WINDOW_SECONDS)
        channel.query_bytes += flow.sent_bytes
        if count_event(channel, flow.start, flow.end):
            channel.total_query_bytes = 0
        channel.total_query_bytes += flow.sent_bytes
        report_growth(triggers, index, channel, channel.query_bytes, _FLOW_INCIDENT_BYTES / 8)
