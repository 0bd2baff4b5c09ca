"""What a site contributes to the count of domains, and what the result does to its incidents."""

import weakref
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from assertions import raises_error
from traffic.prevalence_fixtures import (
    BROWSED_NAME,
    C2_NAME,
    CLIENT,
    MONDAY,
    POLLED_NAME,
    SITE_NAMES,
    simulate_browsing,
    simulate_fleet,
    simulate_sites,
    simulate_timer,
    write_site_directories,
)
from traffic.traffic_fixtures import list_incidents

import vedette
from benchmarks.support.prevalence import PrevalenceFederation
from benchmarks.support.ranking import federate_rankings
from vedette.console.access import AccessPolicy
from vedette.console.app import create_app
from vedette.durations import DAY, HOUR
from vedette.errors import ErrorCode
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.incidents.open_incident import DISMISSAL_PREFIX
from vedette.traffic.logs.schema import NO_FLOWS
from vedette.traffic.logs.sensor import SensorBatch, SensorReader
from vedette.traffic.prevalence import inventory, site_domains
from vedette.traffic.prevalence.evidence import DISCOUNT, describe_prevalence
from vedette.traffic.prevalence.inventory import collect_domain_inventory
from vedette.traffic.prevalence.site_domains import SiteDomains
from vedette.traffic.prevalence.table import PREVALENCE_SECTION, Prevalence, PrevalenceTable
from vedette.traffic.ranking.learned import LearnedRanking
from vedette.traffic.synthetic import merge_telemetry
from vedette.traffic.synthetic.connections import (
    Transfer,
    create_dns_queries,
    create_web_connections,
)
from vedette.traffic.synthetic.flows import create_flows, generate_port_scan
from vedette.traffic.triage.allow_list import AllowList
from vedette.traffic.triage.rule_loader import RuleLoader

BACKGROUND_NAME = "www.news.example"
DOWNLOAD = Transfer(2000, 200_000, 1)
OTHER_CLIENT = CLIENT._replace(address="10.1.0.99")


@pytest.fixture(scope="module")
def log_directories(tmp_path_factory):
    return write_site_directories(simulate_sites(), tmp_path_factory.mktemp("logs"))


@pytest.fixture(scope="module")
def run(log_directories):
    return vedette.train(log_directories)


def collect_inventory(*parts):
    telemetry = merge_telemetry(parts)
    return inventory.collect_domain_inventory([SensorBatch(telemetry.flows, telemetry.events)])


def count_domains(day, site_parts, previous_tables=None):
    inventories = {
        name: collect_inventory(simulate_browsing([BACKGROUND_NAME], day), *parts)
        for name, parts in zip(SITE_NAMES, site_parts, strict=True)
    }
    return PrevalenceFederation(inventories, previous_tables).count_domains()


def get_log_odds(telemetry, table):
    """Return the log odds of the one finding in `telemetry`."""
    telemetry, engine = merge_telemetry([telemetry]), DetectionEngine()
    engine.learned_ranking = LearnedRanking(table)
    engine.process_batch(telemetry.flows, telemetry.events)
    (incident,) = engine.tracker.list_open_incidents()
    return np.log(incident.score / (1 - incident.score))


def get_table(model):
    return PrevalenceTable.from_model_file(model.model_file)


def simulate_transfer(time, client=CLIENT, transfer=DOWNLOAD):
    rng = np.random.default_rng(0)
    return create_web_connections(rng, np.array([time]), client, POLLED_NAME, transfer)


def list_beacon_domains(incidents):
    return {incident.domain for incident in incidents if incident.type == "beacon"}


def test_poller_becomes_a_finding_and_shared_c2_stays_an_incident(run, log_directories):
    alone = vedette.hunt(log_directories["east"])
    assert list_beacon_domains(alone.incidents) == {POLLED_NAME, C2_NAME}
    for name, directory in log_directories.items():
        incidents = vedette.hunt(directory, model=run.sites[name]).incidents
        assert list_beacon_domains(incidents) == {C2_NAME}
    result = vedette.hunt(log_directories["east"], model=run.sites["east"], include_findings=True)
    assert list_beacon_domains(result.incidents) == {POLLED_NAME, C2_NAME}
    assert run.metrics["prevalence"] == {"sites": list(SITE_NAMES)}
    assert get_table(run.model) is None


@pytest.mark.parametrize("command", ["hunt", "watch"])
def test_store_keeps_a_dismissed_channel_with_the_reason(run, tmp_path, command):
    # The first channel closes while the logs are read, and the second is still open at their end.
    channels = merge_telemetry([simulate_timer(POLLED_NAME, day=day) for day in (0, 5)])
    logs, store = write_site_directories({"logs": channels}, tmp_path)["logs"], tmp_path / "db"
    if command == "hunt":
        assert not vedette.hunt(logs, model=run.sites["east"], store=store).incidents
    else:
        assert not list(vedette.watch(run.sites["east"], logs, once=True, store=store))
    stored = [
        item.incident for item in vedette.list_incidents(store, include_findings=True).incidents
    ]
    assert [(item.domain, item.is_alert) for item in stored] == 2 * [(POLLED_NAME, False)]
    assert all(item.reasons[-1].startswith(DISMISSAL_PREFIX) for item in stored)


@pytest.mark.parametrize(
    ("hour", "client", "transfer", "is_incident"),
    [
        (20, CLIENT, DOWNLOAD, True),
        (20, CLIENT, Transfer(200_000, 2000, 1), True),
        (0, CLIENT, DOWNLOAD, True),
        (20, OTHER_CLIENT, DOWNLOAD, False),
    ],
    ids=["task", "result", "before_the_first_finding", "other_host"],
)
def test_data_transfer_revokes_the_discount_at_once(run, hour, client, transfer, is_incident):
    time = MONDAY + hour * HOUR + 1
    parts = simulate_timer(POLLED_NAME), simulate_transfer(time, client, transfer)
    telemetry, model_file = merge_telemetry(parts), run.sites["east"].model_file
    alone, federated = (
        list_incidents(telemetry.flows, telemetry.events, model_file=item)
        for item in (None, model_file)
    )
    assert [item.score for item in federated] == [item.score for item in alone] * is_incident
    if is_incident and hour:
        first_alert, *_ = DetectionEngine(model_file).process_batch(
            telemetry.flows, telemetry.events
        )
        assert first_alert.time == pytest.approx(time, abs=10)


def test_restarted_watch_revokes_a_discount_on_a_data_transfer(run):
    poller, download = map(
        merge_telemetry, ([simulate_timer(POLLED_NAME)], [simulate_transfer(MONDAY + DAY)])
    )
    first, second = (DetectionEngine(run.sites["east"].model_file) for _ in range(2))
    assert not first.process_batch(poller.flows, poller.events)
    second.restore_state(first.export_state())
    (alert,) = second.process_batch(download.flows, download.events)
    assert (alert.incident.type, alert.incident.domain) == ("beacon", POLLED_NAME)


def test_malicious_verdict_revokes_the_discount_of_its_channel(run, tmp_path):
    days = {str(day): simulate_timer(POLLED_NAME, day=day) for day in (0, 5)}
    first_day, later_day = write_site_directories(days, tmp_path).values()
    model, store = run.sites["east"], tmp_path / "db"
    assert not vedette.hunt(first_day, model=model, store=store).incidents
    (stored,) = vedette.list_incidents(store, include_findings=True).incidents
    engine = DetectionEngine(model.model_file)  # As in a running watch.
    loader = RuleLoader(engine, AllowList(()), store)
    assert not any(engine.process_batch(*batch) for batch in SensorReader([first_day]))

    vedette.record_verdict(store, stored.incident.id, "malicious")
    loader.poll_rules()
    assert [alert.incident.id for alert in engine.process_batch(NO_FLOWS)] == [stored.incident.id]
    (incident,) = vedette.hunt(later_day, model=model, store=store).incidents
    assert incident.score == vedette.hunt(later_day).incidents[0].score
    vedette.undo_verdict(store, stored.incident.id)
    assert not vedette.hunt(later_day, model=model, store=store).incidents


@pytest.mark.parametrize("hour", [0, 23])
@pytest.mark.parametrize("client", [CLIENT, OTHER_CLIENT], ids=["same_host", "other_host"])
def test_incident_of_another_type_revokes_the_discounts_of_its_host(run, client, hour):
    scan = generate_port_scan(
        np.random.default_rng(0), MONDAY + hour * HOUR, client.address, "10.1.0.30"
    )
    poller = simulate_timer(POLLED_NAME)
    telemetry = merge_telemetry([poller, replace(poller, flows=scan, events={})])
    model_file = run.sites["east"].model_file
    incidents = list_incidents(telemetry.flows, telemetry.events, model_file=model_file)
    assert list_beacon_domains(incidents) == ({POLLED_NAME} if client == CLIENT else set())


def test_session_that_alerts_only_beside_a_second_beacon_revokes_no_discount(run):
    endpoints = {"src_ip": CLIENT.address, "dest_ip": "10.1.0.30", "dest_port": 3389}
    session = create_flows(np.array([MONDAY + 20 * HOUR]), 9000, 9000, duration=60.0, **endpoints)
    poller, c2 = map(simulate_timer, (POLLED_NAME, C2_NAME))
    telemetry = merge_telemetry([poller, c2, replace(poller, flows=session, events={})])
    model_file = run.sites["east"].model_file
    incidents = list_incidents(telemetry.flows, telemetry.events, model_file=model_file)
    expected = {("beacon", C2_NAME), ("lateral_movement", None)}
    assert {(item.type, item.domain) for item in incidents} == expected


def test_confirmed_beacon_revokes_the_discounts_of_its_host(run, log_directories, tmp_path):
    options = {"model": run.sites["east"], "store": tmp_path / "db"}
    (c2,) = vedette.hunt(log_directories["east"], **options).incidents
    vedette.record_verdict(options["store"], c2.id, "malicious")
    incidents = vedette.hunt(log_directories["east"], **options).incidents
    assert list_beacon_domains(incidents) == {POLLED_NAME, C2_NAME}


def test_watch_applies_a_replaced_model(run):
    telemetry = merge_telemetry([simulate_timer(POLLED_NAME, day=1)])
    shared_model = run.model.model_file
    incidents = list_incidents(telemetry.flows, telemetry.events, model_file=shared_model)
    assert list_beacon_domains(incidents) == {POLLED_NAME}
    engine = DetectionEngine(shared_model)
    engine.set_model(run.sites["east"].model_file)
    alerts = engine.process_batch(telemetry.flows, telemetry.events)
    assert not list_beacon_domains(alert.incident for alert in alerts)


def test_discount_is_bounded_and_requires_a_lookup_of_the_name(run):
    table = get_table(run.sites["east"])
    poller = simulate_timer(POLLED_NAME)
    assert get_log_odds(poller, table) == pytest.approx(get_log_odds(poller, None) - DISCOUNT)

    def forge_server_name(telemetry):
        handshakes = telemetry.events["ssl"].with_columns(server_name=pl.lit(POLLED_NAME))
        return replace(telemetry, events=telemetry.events | {"ssl": handshakes})

    proxied_client = CLIENT._replace(proxy="10.1.0.4")
    for server, client in ("203.0.113.7", CLIENT), (C2_NAME, CLIENT), (C2_NAME, proxied_client):
        forged = forge_server_name(simulate_timer(server, client=client))
        assert get_log_odds(forged, table) == get_log_odds(forged, None) > 0


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        (BROWSED_NAME, {}),
        ("api.video-calls.example", {}),
        ("api.editor-vendor.example", {}),
        (POLLED_NAME, {"period_seconds": 60}),
        (POLLED_NAME, {"period_seconds": 900}),
        (POLLED_NAME, {"jitter": 0.5}),
    ],
)
def test_c2_under_a_common_domain_or_name_gets_no_discount(run, name, profile):
    table, beacon = get_table(run.sites["east"]), simulate_timer(name, **profile)
    assert table.get_prevalence(name) != Prevalence.UNKNOWN
    assert get_log_odds(beacon, table) == get_log_odds(beacon, None) > 0


def test_copy_of_an_endorsed_poller_on_another_host_gets_no_discount(run):
    mimic = simulate_timer(POLLED_NAME, client=OTHER_CLIENT)
    assert get_log_odds(mimic, get_table(run.sites["east"])) == get_log_odds(mimic, None) > 0


@pytest.mark.parametrize(
    ("task_fraction", "transferring_sites", "is_incident"),
    [(0.03, (), True), (0, ("east",), True), (0, ("north", "west"), True), (0, (), False)],
    ids=["tasks", "local_users", "other_sites_users", "only_polls"],
)
def test_c2_through_an_endorsed_service_in_the_training_logs_stays_an_incident(
    task_fraction, transferring_sites, is_incident
):
    beacon = simulate_timer(POLLED_NAME, task_fraction=task_fraction)
    download = simulate_transfer(MONDAY + 80_000, OTHER_CLIENT)
    inventories = {
        name: collect_inventory(
            beacon if name == "east" else simulate_timer(POLLED_NAME),
            *([download] if name in transferring_sites else []),
        )
        for name in SITE_NAMES
    }
    # The other sites have judged their pollers benign.
    table = federate_rankings(inventories, lambda *_: "benign")["east"].table
    assert get_log_odds(beacon, None) > 0
    assert (get_log_odds(beacon, table) > 0) == is_incident


def test_discount_requires_the_endorsed_size(run):
    poller = simulate_timer(POLLED_NAME)
    larger = replace(poller, flows=poller.flows.with_columns(pl.col("resp_ip_bytes") * 5))
    assert get_log_odds(larger, get_table(run.sites["east"])) == get_log_odds(larger, None) > 0


def test_upload_to_an_endorsed_domain_gets_no_discount(run):
    upload = simulate_transfer(MONDAY, transfer=Transfer(50e6, 9000, 60))
    assert get_log_odds(upload, get_table(run.sites["east"])) == get_log_odds(upload, None) > 0


def test_store_and_console_show_prevalence(run, log_directories, tmp_path, cli):
    store_path, model = tmp_path / "incidents.db", run.sites["west"]
    (incident,) = vedette.hunt(log_directories["west"], model=model, store=store_path).incidents
    incidents = vedette.hunt(log_directories["west"]).incidents
    (alone,) = [item for item in incidents if item.domain == C2_NAME]
    assert len(set(incident.reasons) - set(alone.reasons)) >= 1
    description = describe_prevalence(C2_NAME, get_table(model))
    assert description in cli("incidents", store_path, incident.id).out
    client = create_app(store_path, AccessPolicy()).test_client()
    assert f"<dd>{description}</dd>" in client.get(f"/incidents/{incident.id}").text


@pytest.mark.parametrize(
    "profile",
    [
        {"start_hour": 23.5},
        {"start_hour": 23.9, "period_seconds": 360, "jitter": 0},
        {"period_seconds": 5 * 3600},
        {"start_hour": 21},
    ],
    ids=["three_calls", "one_call", "slow", "finding"],
)
def test_beacon_that_is_not_yet_an_incident_is_not_endorsed(profile):
    tables = count_domains(0, 3 * [[simulate_timer(C2_NAME, **profile)]])
    assert tables["east"].get_prevalence(C2_NAME) == Prevalence.SHARED
    assert tables["east"].get_prevalence(BACKGROUND_NAME) == Prevalence.ENDORSED


def test_age_endorses_a_widespread_poller_but_never_a_c2():
    def simulate_site(day, host_count):
        # Where other hosts browse its name, the second C2 is only a finding.
        clients = [
            CLIENT._replace(address=f"10.1.0.{40 + index}") for index in range(host_count - 1)
        ]
        return [
            simulate_fleet(POLLED_NAME, day, host_count),
            *(simulate_timer(name, day) for name in (C2_NAME, BROWSED_NAME)),
            *(simulate_browsing([BROWSED_NAME], day, client) for client in clients),
        ]

    tables, alerting_names = None, []
    for day in (0, 8, 60):  # By the last day, the ages have expired.
        tables = count_domains(day, [simulate_site(day, count) for count in (1, 8, 8)], tables)
        names = C2_NAME, BROWSED_NAME, POLLED_NAME
        timers = {name: simulate_timer(name, day) for name in names}
        timers[POLLED_NAME] = simulate_fleet(POLLED_NAME, day, host_count=1)
        alerting_names.append(
            {name for name in names if get_log_odds(timers[name], tables["east"]) > 0}
        )
    assert alerting_names == [set(names), {C2_NAME, BROWSED_NAME}, set(names)]


@pytest.mark.parametrize("server", [C2_NAME, "203.0.113.7"])
def test_same_c2_at_three_sites_is_an_incident_at_each(server):
    beacon = simulate_timer(server)
    tables = count_domains(0, 3 * [[beacon]])
    assert [get_log_odds(beacon, tables[name]) > 0 for name in SITE_NAMES] == 3 * [True]


def test_new_beacon_at_three_sites_ranks_higher():
    beacon = simulate_timer(C2_NAME, day=3)
    table = count_domains(3, 3 * [[beacon]], count_domains(0, 3 * [[]]))["east"]
    assert table.get_prevalence(C2_NAME) == Prevalence.OUTBREAK
    assert get_log_odds(beacon, table) > get_log_odds(beacon, None)


def test_inventory_has_only_external_domains_that_hosts_connect_to():
    rng, times = np.random.default_rng(0), MONDAY + np.arange(2.0)
    queries, answers = ["wiki.corp.example", "lookup-only.example"], ["10.1.0.9", "203.0.113.9"]
    proxied_names = ["wiki.corp.example", "printer.lan", "intranet", "www.proxied.example"]
    result = collect_inventory(
        create_dns_queries(rng, times, CLIENT.address, CLIENT.resolver, queries, answers),
        simulate_browsing(proxied_names, client=CLIENT._replace(proxy="10.1.0.4")),
        simulate_browsing(["203.0.113.7", "a.direct.example", "b.direct.example"]),
    )
    assert result.domains["domain"].to_list() == ["direct.example", "proxied.example"]


def test_bounded_inventory_never_endorses_a_domain_with_a_finding(monkeypatch):
    monkeypatch.setattr(inventory, "MAX_DOMAIN_COUNT", 3)
    browsing = simulate_browsing(
        [f"www.site-{index}.example" for index in range(6)], 0, CLIENT, 200
    )
    result = collect_inventory(browsing, simulate_timer(C2_NAME, period_seconds=60))
    assert SiteDomains("east", result).is_endorsed.tolist() == [False, True, True]


def test_site_with_a_full_inventory_and_behaviors_gets_a_table(monkeypatch):
    monkeypatch.setattr(site_domains, "MAX_DOMAIN_COUNT", 2)
    tables = count_domains(0, 3 * [[simulate_timer(C2_NAME)]])
    assert len(tables["east"].levels) == 2


def test_previous_run_carries_first_seen_times(run, tmp_path):
    run.save(tmp_path / "first")
    sites = dict.fromkeys(SITE_NAMES, simulate_timer(C2_NAME, day=8))
    directories = write_site_directories(sites, tmp_path)
    table = get_table(vedette.train(directories, previous_run=tmp_path / "first").sites["west"])
    assert table.first_seen[0] < MONDAY + 3600 < table.last_seen[0] - 8 * 86400
    with raises_error(ErrorCode.FILE_NOT_FOUND, "--previous-run", tmp_path / "east"):
        vedette.train(directories, previous_run=tmp_path / "east")


def test_nothing_is_sent_without_three_whole_sites(log_directories, tmp_path):
    pair = {name: log_directories[name] for name in SITE_NAMES[:2]}
    without_names = pair | {"west": log_directories["west"] / "conn.log"}
    for data, options in (pair, {}), (without_names, {}), (log_directories, {"sites": 3}):
        run = vedette.train(data, **options)
        assert "prevalence" not in run.metrics
        assert not {"share_sketch_secret", "mask_sketch"} & run.metrics["sent"]["kinds"].keys()
    with raises_error(ErrorCode.CONFLICTING_OPTIONS, "--privacy-epsilon"):
        vedette.train(log_directories, privacy_epsilon=3)


def test_secure_aggregation_gives_the_same_table(run, log_directories):
    masked = vedette.train(log_directories, secure_aggregation=True)
    tables = get_table(run.sites["east"]), get_table(masked.sites["east"])
    assert tables[0].levels.tolist() == tables[1].levels.tolist()
    assert tables[0].domain_hashes.tolist() == tables[1].domain_hashes.tolist()


def test_model_with_invalid_table_is_rejected(run, tmp_path):
    table = get_table(run.sites["east"])
    replace(table, levels=table.levels[1:]).store_in(run.model.model_file).save(tmp_path / "model")
    with raises_error(ErrorCode.CORRUPT_FILE, f"{PREVALENCE_SECTION}/levels"):
        vedette.load(tmp_path / "model")


def test_inventory_frees_its_engine_without_a_garbage_collection(monkeypatch):
    engines = weakref.WeakSet()

    def create_engine(*arguments, **options):
        engines.add(engine := DetectionEngine(*arguments, **options))
        return engine

    monkeypatch.setattr("vedette.traffic.prevalence.inventory.DetectionEngine", create_engine)
    collect_domain_inventory([])
    assert not engines
