"""Domain generation algorithms: a host that looks up many registered domains that do not exist."""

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
    format_duration,
    weigh_magnitude,
)
from vedette.traffic.detectors.state_table import (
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
from vedette.traffic.dns_queries import detect_resolver
from vedette.traffic.features.hash_table import combine_hashes
from vedette.traffic.names import has_public_suffix, map_distinct

_WINDOW_SECONDS = 4 * HOUR
_FINDING_COUNT, _INCIDENT_COUNT = 5.0, 30.0
_MIN_RECURSION_SERVER_COUNT = 10
_RANDOM_LABEL = r"^[^.]*([bcdfghjklmnpqrstvwxz]{4}|[a-z]\d+[a-z]+\d)"
"""Four consonants in a row, or digits among the letters. Few words have either."""


class DgaDetector(EventDetector):
    name = "dga"

    def __init__(self) -> None:
        self.hosts = create_episode_table(
            1 << 14,
            domain_count="f8",
            total_domain_count="i8",
            random_count="f8",
            server_count="f8",
            is_resolver="?",
        )
        self.seen = create_state_table(1 << 16)

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        if (queries := batch.queries) is None:
            return
        is_failed = queries.events["response_code"].eq_missing("NXDOMAIN").to_numpy()
        if not len(indices := np.flatnonzero(queries.is_unicast & is_failed)):
            return
        # Search suffixes and browsers' probes fail under names that nobody could register.
        domains = queries.events["domain"]
        indices = indices[map_distinct(domains[indices], has_public_suffix, pl.Boolean).to_numpy()]
        rows = queries.rows.take(indices)
        rows["is_marked"] = domains[indices].str.contains(_RANDOM_LABEL).to_numpy()
        tables = self.hosts, self.seen
        for trigger in self.run_kernel(
            _track_failed_domains, rows, queries.events, *tables, event_indices=indices
        ):
            host, event = trigger.entry, trigger.event
            random_share = host.random_count / host.domain_count
            evidence = [
                Evidence(
                    "failed_domain_count",
                    weigh_magnitude(host.domain_count, _INCIDENT_COUNT, 1.5, 3.0),
                    f"{host.total_domain_count:,} distinct domains in "
                    f"{format_duration(host.last_seen - host.first_seen)} do not exist, "
                    f"such as {event['domain']}",
                ),
                Evidence(
                    "random_domains",
                    min(5 * random_share, 3.0) - 0.5,
                    f"{random_share:.0%} look random",
                ),
            ]
            if host.is_resolver:
                reason = "the source is a resolver, which relays all its clients' mistyped names"
                evidence.append(Evidence("relayed_domains", -4.0, reason))
            yield Finding(
                type=self.name,
                incident_key=(trigger.row.source,),
                trigger=trigger,
                evidence=evidence,
                direction="outbound",
            )


@kernel
def _track_failed_domains(
    rows: Array, hosts: StateTable, triggers: TriggerBuffer, seen: StateTable
) -> None:
    for index, row in enumerate(rows):
        host = get_entry(hosts, row.source)
        decay = advance_clock(host, row.time, _WINDOW_SECONDS)
        is_new = mark_seen(seen, combine_hashes(row.source, row.domain), row.time, DAY)
        if count_event(host, row.time, row.time):
            host.total_domain_count = 0
        host.total_domain_count += is_new
        host.domain_count = host.domain_count * decay + is_new
        host.random_count = host.random_count * decay + (is_new and row.is_marked)
        # A resolver is queried by other hosts, or queries many authoritative servers itself.
        is_queried = detect_resolver(seen, row)
        server = combine_three(row.source, row.destination, 1)
        host.server_count = host.server_count * decay + mark_seen(seen, server, row.time, DAY)
        host.is_resolver = is_queried or host.server_count >= _MIN_RECURSION_SERVER_COUNT
        report_growth(triggers, index, host, host.domain_count, _FINDING_COUNT)
