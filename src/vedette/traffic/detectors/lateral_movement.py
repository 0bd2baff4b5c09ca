"""Lateral movement: a new administrative edge between two local hosts.

An edge alone is only a finding. Remote execution on it, or another incident at its source, makes
it an incident.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl

from vedette.durations import DAY, HOUR
from vedette.kernels.jit import kernel
from vedette.section import Array
from vedette.traffic.channels import EventBatch
from vedette.traffic.detectors.base import EventDetector, Evidence, Finding
from vedette.traffic.detectors.state_table import (
    Record,
    StateTable,
    TriggerBuffer,
    add_trigger,
    advance_clock,
    count_event,
    create_episode_table,
    create_state_table,
    get_entry,
)
from vedette.traffic.features.addresses import encode_addresses
from vedette.traffic.features.hash_table import combine_hashes, hash_rows
from vedette.traffic.features.home_network import INTERNAL
from vedette.traffic.logs.log_type import EVENT_KEY_COLUMNS
from vedette.traffic.logs.schema import TCP


class Technique(NamedTuple):
    evidence: Evidence
    log_type: str
    condition: pl.Expr


def _matches(column: str, pattern: str) -> pl.Expr:
    return pl.col(column).str.contains(f"(?i){pattern}")


# The position of a service, and then of a technique, is its bit in stored states: only append.
SERVICES = {
    (139, 445): Evidence("smb_session", 0.0, "SMB session"),
    (135,): Evidence("rpc_session", 0.3, "RPC session"),
    (22,): Evidence("ssh_session", 0.7, "SSH session"),
    (3389,): Evidence("rdp_session", 0.7, "RDP session"),
    (5985, 5986): Evidence("winrm_session", 2.0, "WinRM session"),
}
TECHNIQUES = (
    Technique(
        Evidence("service_manager", 1.0, "remote access to the service control manager"),
        "dce_rpc",
        _matches("endpoint", "^svcctl$"),
    ),
    Technique(
        Evidence("service_creation", 2.5, "remote service creation or start"),
        "dce_rpc",
        _matches("operation", "CreateService|StartService|ChangeServiceConfig"),
    ),
    Technique(
        Evidence("scheduled_task", 3.0, "remote scheduled task"),
        "dce_rpc",
        _matches("operation", "SchRpcRegisterTask|SchRpcRun|JobAdd"),
    ),
    Technique(
        Evidence("wmi_execution", 3.0, "WMI method call or event subscription"),
        "dce_rpc",
        _matches("operation", "^(ExecMethod|PutInstance)"),
    ),
    Technique(
        Evidence("dcom_activation", 1.0, "remote DCOM activation"),
        "dce_rpc",
        # Suricata can log the bind without the call.
        _matches("operation", "RemoteCreateInstance|RemoteGetClassObject")
        | _matches("endpoint", "^IRemoteSCMActivator$"),
    ),
    Technique(
        Evidence("administrative_share", 2.0, "access to an administrative share"),
        "smb",
        _matches("path", r"(^|\\)(admin|[a-z])\$$"),
    ),
    Technique(
        Evidence("executable_write", 2.0, "an executable written over SMB"),
        "smb",
        _matches("action", "WRITE") & _matches("file_name", r"\.(exe|dll|ps1|bat|vbs|hta|scr)$"),
    ),
    Technique(
        Evidence("registry_export", 3.5, "a registry hive saved remotely, as to dump credentials"),
        "dce_rpc",
        _matches("operation", "BaseRegSaveKey"),
    ),
)

_FIRST_TECHNIQUE_BIT = 16
_EVIDENCE_BY_BIT = dict(enumerate(SERVICES.values())) | {
    bit: technique.evidence for bit, technique in enumerate(TECHNIQUES, _FIRST_TECHNIQUE_BIT)
}
_SMB_SESSION = 1
_PRIOR = -2.5
_DIRECTORY_PORTS = (88, 389, 636, 3268)
"""Kerberos and LDAP, which mark a domain controller."""
_MIN_SESSION_PACKETS = 3
_MIN_PUSHED_BYTES = 100_000
_FLOW_COLUMNS = ("duration", "ip_proto", "orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes")
_MIN_SERVER_CLIENTS, _MIN_FAN_OUT = 3, 5.0
_ESTABLISHED_SECONDS = 3 * DAY
_EDGE_ROW = np.dtype(
    [
        *((name, "f8") for name in ("time", "downloaded_bytes")),
        *((name, "u8") for name in ("source", "destination")),
        ("techniques", "i8"),
        ("is_blocked", "?"),
    ],
    align=True,
)


class LateralMovementDetector(EventDetector):
    name = "lateral_movement"

    def __init__(self) -> None:
        self.edges = create_episode_table(
            1 << 18,
            created_at="f8",
            techniques="i8",
            is_answered="?",
            downloaded_bytes="f8",
            client_count="i4",
            fan_out="f8",
            is_directory_server="?",
        )
        self.hosts = create_state_table(
            1 << 17, client_count="i4", fan_out="f8", blocked_count="f8", is_directory_server="?"
        )

    def detect(self, batch: EventBatch) -> Iterator[Finding]:
        (rows, indices), events = _select_flows(batch), batch.flows
        if log_types := sorted(batch.events.keys() & {item.log_type for item in TECHNIQUES}):
            parts = [(rows, events[indices]), *(_select_events(batch, name) for name in log_types)]
            rows = np.concatenate([part[0] for part in parts])
            columns = (*EVENT_KEY_COLUMNS, *_FLOW_COLUMNS)
            events = pl.concat([part[1].select(columns) for part in parts], how="vertical_relaxed")
            indices = np.argsort(rows["time"], kind="stable")
            rows = rows[indices]
        for trigger in self.run_kernel(
            _track_edges, rows, events, self.edges, self.hosts, event_indices=indices
        ):
            yield Finding(
                type=self.name,
                incident_key=(trigger.row.source, trigger.row.destination),
                trigger=trigger,
                evidence=list(_weigh_edge(trigger.entry)),
                direction="internal",
                is_revision=True,
            )


def _select_flows(batch: EventBatch) -> tuple[Array, Array]:
    """Return edge rows and indices of the local flows to administrative or directory services."""
    indices = _find_local_flows(batch.rows, _get_bits_by_port())
    flows = batch.rows.take(indices)
    is_session = (
        np.minimum(flows["sent_packets"], flows["received_packets"]) >= _MIN_SESSION_PACKETS
    )
    is_partial = flows["is_midstream"] | (flows["received_packets"] == 0)
    is_session |= is_partial & flows["is_answered"]
    rows = np.zeros(len(flows), _EDGE_ROW)
    rows["time"], rows["source"], rows["destination"] = (
        flows["end"],
        flows["source"],
        flows["destination"],
    )
    rows["techniques"], rows["is_blocked"] = _get_bits_by_port()[flows["port"]], ~is_session
    rows["downloaded_bytes"] = flows["received_bytes"] - 2 * flows["sent_bytes"]
    is_selected = is_session | flows["is_failed"]
    return rows[is_selected], indices[is_selected]


def _select_events(batch: EventBatch, log_type: str) -> tuple[Array, pl.DataFrame]:
    """Return the events between local hosts that show a technique, as edge rows."""
    bits = pl.sum_horizontal(
        technique.condition.fill_null(False).cast(pl.Int64) * (1 << bit)
        for bit, technique in enumerate(TECHNIQUES, _FIRST_TECHNIQUE_BIT)
        if technique.log_type == log_type
    )
    events = batch.events[log_type].select(*EVENT_KEY_COLUMNS, techniques=bits)
    events = events.filter(pl.col("techniques") != 0)
    sources, destinations = map(encode_addresses, events.select("src_ip", "dest_ip"))
    rows = np.zeros(events.height, _EDGE_ROW)
    rows["time"], rows["techniques"] = events["ts"], events["techniques"]
    rows["source"], rows["destination"] = hash_rows(sources), hash_rows(destinations)
    # Ends that are both unknown count as local, since a log may flag local addresses itself.
    is_local = np.equal(*map(batch.home_network.contains_addresses, (sources, destinations)))
    placeholders = dict.fromkeys(_FLOW_COLUMNS, 0) | {"ip_proto": TCP}
    return rows[is_local], events.filter(is_local).with_columns(**placeholders)


@cache
def _get_bits_by_port() -> Array:
    bits = np.zeros(1 << 16, np.int64)
    for bit, ports in enumerate(SERVICES):
        bits[list(ports)] = 1 << bit
    bits[list(_DIRECTORY_PORTS)] = -1
    return bits


def _weigh_edge(edge: Record) -> Iterator[Evidence]:
    if edge.last_seen - edge.created_at > _ESTABLISHED_SECONDS:
        yield Evidence(
            "established_edge",
            _PRIOR - 1.0,
            "a new technique between hosts that have long been connected",
        )
    else:
        yield Evidence("new_edge", _PRIOR, "a new administrative connection between these hosts")
    yield from (item for bit, item in _EVIDENCE_BY_BIT.items() if edge.techniques >> bit & 1)
    if not edge.is_answered:
        yield Evidence("blocked_edge", -4.0, "the attempts were blocked")
        return
    if edge.techniques & _SMB_SESSION and edge.downloaded_bytes < -2 * _MIN_PUSHED_BYTES:
        yield Evidence("smb_upload", 0.5, "it mostly uploads")
    elif edge.techniques == _SMB_SESSION and edge.downloaded_bytes > 0:
        yield Evidence("smb_download", -1.0, "it mostly downloads, like the use of a file share")
    if edge.is_directory_server or edge.client_count >= _MIN_SERVER_CLIENTS:
        weight = -0.7 if edge.techniques >> _FIRST_TECHNIQUE_BIT else -2.0
        yield Evidence("shared_server", weight, "the destination is a server that other hosts use")
    elif edge.fan_out >= _MIN_FAN_OUT:
        yield Evidence(
            "fan_out", 2.6, f"the source reached {edge.fan_out:.0f} new hosts within an hour"
        )


@kernel
def _find_local_flows(flows: Array, bits_by_port: Array) -> Array:
    indices, count = np.empty(len(flows), np.int64), 0
    for index, flow in enumerate(flows):
        indices[count] = index
        count += (
            flow.direction == INTERNAL and flow.protocol == TCP and bits_by_port[flow.port] != 0
        )
    return indices[:count]


@kernel
def _track_edges(
    rows: Array, edges: StateTable, triggers: TriggerBuffer, hosts: StateTable
) -> None:
    """A row whose `techniques` is -1 only marks its destination as a directory server."""
    for index, row in enumerate(rows):
        if row.techniques < 0:
            get_entry(hosts, row.destination).is_directory_server |= not row.is_blocked
            continue
        source = get_entry(hosts, row.source)
        decay = advance_clock(source, row.time, HOUR)
        source.fan_out *= decay
        source.blocked_count = source.blocked_count * decay + row.is_blocked
        if row.is_blocked and source.blocked_count > _MIN_FAN_OUT:
            continue  # That is a scan, which must not evict the real edges.
        edge = get_entry(edges, combine_hashes(row.source, row.destination))
        if row.is_blocked and edge.is_answered:
            continue
        is_new = not (edge.is_answered or row.is_blocked)
        if is_new or edge.event_count == 0:
            edge.created_at, edge.is_answered = row.time, not row.is_blocked
        if count_event(edge, row.time, row.time) or is_new:
            edge.techniques = 0
        source.fan_out += is_new
        edge.downloaded_bytes += row.downloaded_bytes
        # Reassess now and then, since the destination may since have proved to be a server.
        if row.techniques & ~edge.techniques or edge.event_count >= 2 * edge.reported_count:
            edge.techniques |= row.techniques
            edge.fan_out = source.fan_out
            destination = get_entry(hosts, row.destination)
            destination.client_count += is_new
            edge.client_count = destination.client_count
            edge.is_directory_server = destination.is_directory_server
            add_trigger(triggers, index, edge)
