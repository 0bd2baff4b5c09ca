"""The detectors on synthetic variants of real tools, networks and sensors."""

import numpy as np
import polars as pl
import pytest
from traffic.traffic_fixtures import HOUR, create_seeded_rng, list_incidents

from vedette.traffic import channels
from vedette.traffic.detectors import beacon
from vedette.traffic.logs.schema import ICMP, UDP
from vedette.traffic.synthetic import Client, Office, Telemetry, merge_telemetry
from vedette.traffic.synthetic import command_and_control as c2
from vedette.traffic.synthetic.benign import BENIGN_SIMULATORS
from vedette.traffic.synthetic.connections import (
    Session,
    Transfer,
    create_connections,
    create_dns_queries,
    create_sessions,
    create_web_connections,
    sample_transfers,
)
from vedette.traffic.synthetic.internet import (
    HEX_ALPHABET,
    sample_addresses,
    sample_domains,
    sample_strings,
)
from vedette.traffic.synthetic.intrusion import simulate_brute_force, simulate_upload

OFFICE = Office(client_count=6)
START, CLIENT = OFFICE.start_time, OFFICE.clients[0]
HOST, RESOLVER, SERVER = CLIENT.address, CLIENT.resolver, OFFICE.web_server
ATTACKER, C2_NAME = "203.0.113.7", "cdn.c2.invalid"
BEACON, LONG_CONNECTION = ("beacon", HOST, ATTACKER), ("long_connection", HOST, ATTACKER)
CHECK_IN = Transfer(600, 900, 0.2)


@pytest.fixture
def rng():
    return create_seeded_rng()


def summarize_incidents(*parts):
    telemetry = merge_telemetry(parts)
    return sorted(
        (incident.type, incident.source, incident.domain or incident.destination)
        for incident in list_incidents(telemetry.flows, telemetry.events)
    )


def create_timer_times(period=120, hours=12):
    return START + np.arange(60.0, hours * HOUR, period)


def sample_random_times(rng, count, seconds=12 * HOUR):
    return START + np.sort(rng.uniform(0, seconds, count))


def list_hosts(count):
    return [f"10.2.{index // 250}.{index % 250 + 1}" for index in range(count)]


def create_lookups(rng):
    """Return browsing by `CLIENT`, which shows that the sensor logs its DNS queries."""
    names = sample_domains(rng, 10)
    return create_web_connections(rng, START + np.arange(10.0), CLIENT, names, CHECK_IN)


def create_pings(rng, times, transfer, **fields):
    fields |= {"protocol": ICMP, "src_port": 8}
    return create_connections(rng, times, HOST, ATTACKER, 0, transfer, **fields)


def drop_responses(telemetry):
    """Return the flows as Zeek logs them if it sees only the clients' packets."""
    counters = dict.fromkeys(("resp_pkts", "resp_bytes", "resp_ip_bytes"), 0)
    values = counters | {"conn_state": "RSTOS0", "history": "SADR"}
    flows = telemetry.flows
    columns = {name: pl.lit(value, flows.schema[name]) for name, value in values.items()}
    return Telemetry(flows.with_columns(**columns))


@pytest.mark.parametrize(
    "fields", [{}, {"state": "S0"}, {"state": "REJ"}, {"protocol": UDP}], ids=str
)
def test_beacon_from_a_fixed_source_port_is_detected(rng, fields):
    times = create_timer_times()
    beacon = create_connections(rng, times, HOST, ATTACKER, 4444, CHECK_IN, src_port=5000, **fields)
    assert summarize_incidents(beacon) == [BEACON]


def test_keepalives_of_one_connection_are_no_beacon(rng):
    fields = {"state": "OTH", "src_port": 5000}
    times = create_timer_times(600)
    keepalives = create_connections(rng, times, HOST, ATTACKER, 443, Transfer(), **fields)
    assert summarize_incidents(keepalives) == []


def test_beacon_over_ipv6_is_detected(rng):
    endpoints = "fd00:1::9", "2001:db8:7::7"
    beacon = create_connections(rng, create_timer_times(), *endpoints, 443, CHECK_IN)
    assert summarize_incidents(beacon) == [("beacon", *endpoints)]


def test_tls_on_the_dns_port_is_a_beacon(rng):
    beacon = create_web_connections(rng, create_timer_times(), CLIENT, ATTACKER, CHECK_IN, port=53)
    assert summarize_incidents(beacon) == [BEACON]


@pytest.mark.parametrize(
    ("sent", "received", "is_tunnel"), [(56, 56, False), (40, 90, True), (400, 400, True)]
)
def test_pings_alert_only_with_an_unusual_payload(rng, sent, received, is_tunnel):
    pings = create_pings(rng, create_timer_times(), Transfer(sent, received, 0.02))
    assert summarize_incidents(create_lookups(rng), pings) == [BEACON] * is_tunnel
    count = 30_000  # Zeek logs fast pings as one flow.
    transfer = Transfer(sent * count, received * count, 8 * HOUR)
    stream = create_pings(rng, np.array([START + 60]), transfer, message_count=count)
    assert summarize_incidents(create_lookups(rng), stream) == [LONG_CONNECTION] * is_tunnel


@pytest.mark.parametrize(("port", "is_attack"), [(31337, True), (51820, False), (5060, False)])
def test_udp_keepalives_alert_except_for_vpns_and_telephony(rng, port, is_attack):
    def create_keepalives(times, transfer, **fields):
        return create_connections(
            rng, times, HOST, ATTACKER, port, transfer, protocol=UDP, src_port=5000, **fields
        )

    slow = create_keepalives(create_timer_times(), Transfer(60, 60, 0.1))
    assert summarize_incidents(create_lookups(rng), slow) == [BEACON] * is_attack
    transfer = Transfer(240_000, 240_000, 12 * HOUR)
    fast = create_keepalives(np.array([START + 60]), transfer, message_count=4000)
    assert summarize_incidents(create_lookups(rng), fast) == [LONG_CONNECTION] * is_attack


def test_many_beacons_from_one_host_to_one_block_are_all_detected(rng):
    servers = [f"203.0.113.{index}" for index in range(1, 25)]
    beacons = [
        create_connections(rng, create_timer_times(60 * index, 24), HOST, server, 443, CHECK_IN)
        for index, server in enumerate(servers, 1)
    ]
    assert {server for *_, server in summarize_incidents(*beacons)} == set(servers)


def test_beacon_beside_browsing_of_the_same_name_is_detected(rng):
    transfer = sample_transfers(rng, 300, Transfer(2000, 30_000, 5))
    times = OFFICE.sample_work_times(rng, 300)
    browsing = create_web_connections(rng, times, CLIENT, C2_NAME, transfer)
    beacon = c2.simulate_beacon(rng, START + 8 * HOUR, CLIENT, C2_NAME, c2.BeaconProfile())
    assert summarize_incidents(browsing, beacon) == [("beacon", HOST, C2_NAME)]


def test_file_sharing_does_not_hide_a_beacon_and_seeding_is_no_upload(rng):
    ports, peers = rng.integers(10_000, 60_000, 40), sample_addresses(rng, 40)
    sharing = create_connections(rng, START + np.arange(40.0), HOST, peers, ports, CHECK_IN)
    times, transfer = np.array([START + HOUR]), Transfer(2e9, 1e5, 600)
    seeding = create_connections(rng, times, HOST, peers[0], ports[0], transfer)
    beacon = create_connections(rng, create_timer_times(), HOST, ATTACKER, 4444, CHECK_IN)
    assert summarize_incidents(sharing, seeding, beacon) == [BEACON]


@pytest.mark.parametrize(("user_count", "incident_count"), [(10, 10), (80, 0)])
def test_prevalence_is_relative_to_the_network_size(rng, user_count, incident_count):
    hosts = list_hosts(1000)
    activity = create_connections(rng, np.full(1000, START), hosts, "198.18.0.1", 443, CHECK_IN)
    times = np.tile(create_timer_times(600), user_count)
    sources = np.repeat(hosts[:user_count], len(times) // user_count)
    beacons = create_connections(rng, times, sources, ATTACKER, 443, CHECK_IN)
    assert len(summarize_incidents(activity, beacons)) == incident_count


def test_popular_destinations_do_not_evict_a_slow_beacon():
    rng, count = create_seeded_rng(), 150_000
    hosts, sites = np.array(list_hosts(4000)), np.array(sample_addresses(rng, 100))
    beacon_times = create_timer_times(HOUR, 24)
    times = sample_random_times(rng, count, 2 * HOUR)
    endpoints = rng.choice(hosts, count), rng.choice(sites, count)
    browsing = create_connections(rng, times, *endpoints, 443, CHECK_IN)
    beacon = create_connections(rng, beacon_times, HOST, ATTACKER, 443, CHECK_IN)
    flows = merge_telemetry([browsing, browsing, beacon]).flows
    [incident] = list_incidents(flows)
    assert (incident.destination, incident.event_count) == (ATTACKER, len(beacon_times))


def test_slow_beacon_is_one_incident_when_tables_are_full(rng, monkeypatch, caplog):
    monkeypatch.setattr(beacon, "CHANNEL_CAPACITY", 256)
    monkeypatch.setattr(channels, "MEMBERSHIP_CAPACITY", 256)
    count = 60_000  # Ten times the capacity between two calls.
    times = START + np.sort(rng.uniform(0, 24 * HOUR, count))
    hosts, sites = rng.choice(list_hosts(1000), count), sample_addresses(rng, 5000)
    browsing = create_connections(rng, times, hosts, rng.choice(sites, count), 443, CHECK_IN)
    calls = create_connections(rng, create_timer_times(HOUR, 24), HOST, ATTACKER, 443, CHECK_IN)
    [incident] = list_incidents(merge_telemetry([browsing, calls]).flows)
    [expected] = list_incidents(calls.flows)
    assert (incident.destination, incident.score) == (ATTACKER, expected.score)
    assert sum("beacon channels" in message for message in caplog.messages) == 1


def test_uptime_monitor_of_a_public_service_is_no_beacon(rng):
    times, visitors = sample_random_times(rng, 3000), sample_addresses(rng, 3000)
    visits = create_connections(rng, times, visitors, SERVER, 443, CHECK_IN)
    monitor = create_connections(rng, create_timer_times(), ATTACKER, SERVER, 443, CHECK_IN)
    assert summarize_incidents(visits, monitor) == []


def test_log_shipping_is_no_long_connection(rng):
    times, transfer = np.array([START]), Transfer(5e6, 4e6, 24 * HOUR)
    assert summarize_incidents(create_connections(rng, times, HOST, ATTACKER, 5044, transfer)) == []


def test_idle_dns_beacon_is_detected_but_a_blocked_tracker_is_not(rng):
    profile = c2.BeaconProfile(period_seconds=300)
    beacon = c2.simulate_dns_beacon(rng, START, CLIENT, "c2.invalid", profile)
    times = create_timer_times()
    names, answers = ["metrics.tracker.test"] * len(times), ["0.0.0.0"] * len(times)
    blocked = create_dns_queries(rng, times, HOST, RESOLVER, names, answers)
    assert summarize_incidents(beacon, blocked) == [("dns_tunnel", HOST, "c2.invalid")]


def test_dns_tunnel_without_a_domain_is_detected(rng):
    payloads = sample_strings(rng, 600, 18, 34, HEX_ALPHABET)
    names, times = [f"dnscat.{payload}" for payload in payloads], START + np.arange(600.0)
    fields = {"query_type": "TXT", "has_single_port": True}
    tunnel = create_dns_queries(rng, times, HOST, ATTACKER, names, payloads, **fields)
    assert summarize_incidents(tunnel) == [("dns_tunnel", HOST, "dnscat")]


@pytest.mark.parametrize("query_type", ["A", "TXT"])
def test_blocklist_lookups_are_no_tunnel(rng, query_type):
    names = [f"{address}.zen.blocklist.test" for address in sample_addresses(rng, 3000)]
    times = sample_random_times(rng, 3000)
    lookups = create_dns_queries(rng, times, SERVER, RESOLVER, names, query_type=query_type)
    assert summarize_incidents(lookups) == []


def test_resolver_is_quiet_for_mistyped_names_and_dead_servers_but_not_for_a_dga(rng):
    times, servers = sample_random_times(rng, 2000), np.array(sample_addresses(rng, 2000))
    recursion = create_dns_queries(rng, times, RESOLVER, servers, sample_domains(rng, 2000))
    fields = {"protocol": UDP, "state": "S0"}
    dead_servers = sample_addresses(rng, 100)
    timeouts = create_connections(
        rng, times[::20], RESOLVER, dead_servers, 53, Transfer(45), **fields
    )
    assert summarize_incidents(recursion, timeouts) == []
    dga = c2.simulate_dga(rng, START + HOUR, Client(RESOLVER, servers[0]))
    assert [item[:2] for item in summarize_incidents(recursion, dga)] == [("dga", RESOLVER)]


def test_syn_scan_of_open_ports_is_detected(rng):
    fields = {"orig_pkts": 2, "orig_ip_bytes": 84, "resp_pkts": 1, "resp_ip_bytes": 44}
    times = START + np.arange(40) / 100
    sweep = create_connections(
        rng, times, HOST, list_hosts(40), 445, Transfer(), state="RSTO", **fields
    )
    assert summarize_incidents(sweep) == [("scan", HOST, None)]


def test_udp_flood_of_random_ports_is_a_flood(rng):
    times, ports = sample_random_times(rng, 5000, 10), rng.integers(1, 65536, 5000)
    fields = {"protocol": UDP, "state": "S0"}
    flood = create_connections(rng, times, HOST, ATTACKER, ports, Transfer(512), **fields)
    assert summarize_incidents(flood) == [("flood", HOST, ATTACKER)]


def test_answered_flood_from_one_client_is_detected(rng):
    times = sample_random_times(rng, 30_000, 120)
    flood = create_connections(rng, times, ATTACKER, SERVER, 80, CHECK_IN)
    assert summarize_incidents(flood) == [("flood", ATTACKER, SERVER)]


def test_database_queries_are_no_brute_force_but_failed_logins_are(rng):
    times = sample_random_times(rng, 2000, HOUR)
    transfer = sample_transfers(rng, 2000, Transfer(900, 3000, 0.05), 0.15)
    queries = create_connections(rng, times, SERVER, OFFICE.file_server, 3306, transfer)
    guesses = simulate_brute_force(rng, START, HOST, OFFICE.file_server, 3306, is_ssh=False)
    assert summarize_incidents(queries, guesses) == [("brute_force", HOST, OFFICE.file_server)]


def test_remote_registry_dump_is_lateral_movement(rng):
    session = Session(445, Transfer(9000, 90_000, 5), ["winreg.BaseRegSaveKey"], "IPC$")
    dump = create_sessions(rng, np.array([START]), HOST, SERVER, [session])
    assert summarize_incidents(dump) == [("lateral_movement", HOST, SERVER)]


def test_gigabytes_to_a_popular_storage_service_are_an_upload(rng):
    names = [f"shard{index}.storage.test" for index in range(10)]
    times, download = START + np.arange(10.0), Transfer(900, 90_000, 1)
    usage = [
        create_web_connections(rng, times, client, names, download) for client in Office().clients
    ]
    upload = simulate_upload(rng, START + HOUR, CLIENT, names[0], 8e9, HOUR, 40)
    assert summarize_incidents(*usage, upload) == [("upload", HOST, names[0])]


def test_presenting_in_a_video_call_is_no_upload(rng):
    times, transfer = np.array([START + 60]), Transfer(2e9, 1e8, 2 * HOUR)
    call = create_connections(rng, times, HOST, ATTACKER, 8801, transfer, protocol=UDP)
    assert summarize_incidents(create_lookups(rng), call) == []


def test_sensor_of_one_direction_is_quiet_for_browsing_and_downloads(rng):
    download = create_connections(
        rng, np.array([START]), HOST, ATTACKER, 443, Transfer(900, 4e9, 600)
    )
    browsing = BENIGN_SIMULATORS["browsing"](rng, OFFICE).filter_rows(pl.col("dest_port") == 443)
    assert summarize_incidents(drop_responses(browsing), drop_responses(download)) == []


def test_sensor_of_one_direction_detects_uploads_and_brute_force(rng):
    upload = simulate_upload(rng, START, CLIENT, ATTACKER)
    guesses = simulate_brute_force(rng, START, ATTACKER, SERVER)
    assert summarize_incidents(drop_responses(upload), drop_responses(guesses)) == [
        ("brute_force", ATTACKER, SERVER),
        ("upload", HOST, ATTACKER),
    ]
