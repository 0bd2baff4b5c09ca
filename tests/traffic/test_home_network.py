"""An estimated public home network gives the same results as a configured one."""

import numpy as np
import polars as pl
import pytest
from traffic.traffic_fixtures import (
    EXTERNAL_HOST,
    HOST,
    MONDAY,
    TUESDAY,
    create_seeded_rng,
    get_alert_metadata,
    get_benign_flows,
    get_traffic_model,
    write_flow_log,
)

import vedette
from vedette.traffic import synthetic
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.features.addresses import encode_addresses
from vedette.traffic.features.extractor import FlowFeatureExtractor

PUBLIC_PREFIX = "192.0.2"


def create_connections(sources, destinations):
    times = MONDAY + np.arange(len(sources), dtype=float)
    return synthetic.create_flows(
        times, 90, 90, src_ip=sources, dest_ip=destinations, dest_port=443
    )


def estimate_home_network(flows):
    features = FlowFeatureExtractor()
    features.extract_features(flows)
    return features.home_network.estimator.cidrs, bool(features.home_network.describe_mismatch())


def create_scanned_day(start=TUESDAY):
    scan = synthetic.generate_port_scan(
        create_seeded_rng(), start + 40_000, EXTERNAL_HOST, f"{PUBLIC_PREFIX}.2", 300
    )
    return synthetic.merge_by_end_time([get_benign_flows(start, PUBLIC_PREFIX), scan])


@pytest.mark.parametrize(
    ("local_hosts", "external_pattern", "cidrs"),
    [
        (["192.0.2.7"], "198.18.{}.1", ["192.0.2.0/24"]),
        (
            [f"198.19.{n}.7" for n in range(9)],
            "198.18.{}.1",
            [f"198.19.{n}.0/24" for n in range(9)],
        ),
        (["2001:db8:5:1::7", "2001:db8:5:2::7"], "3fff:{}::1", ["2001:db8:5::/48"]),
    ],
)
def test_estimate_includes_local_prefixes_and_excludes_popular_external_ones(
    local_hosts, external_pattern, cidrs
):
    local = create_seeded_rng().choice(local_hosts, 3000)
    external = [external_pattern.format(n) for n in create_seeded_rng(1).zipf(1.2, 3000) % 250]
    assert (
        estimate_home_network(create_connections(local, external))
        == estimate_home_network(create_connections(external, local))
        == (cidrs, False)
    )


def test_estimate_excludes_a_scanner_of_many_prefixes():
    sweep = synthetic.generate_host_scan(create_seeded_rng(), MONDAY, EXTERNAL_HOST)
    assert estimate_home_network(
        pl.concat([sweep, get_benign_flows(network_prefix=PUBLIC_PREFIX)])
    ) == (
        [f"{PUBLIC_PREFIX}.0/24"],
        False,
    )


def test_spoofed_flood_causes_no_warning():
    flood = synthetic.generate_flood(create_seeded_rng(), MONDAY, EXTERNAL_HOST)
    assert estimate_home_network(pl.concat([flood, get_benign_flows()[:200]])) == ([], False)


def test_estimate_matches_configured_network_and_is_not_stored_in_models(tmp_path):
    training_log = write_flow_log(tmp_path / "training", create_scanned_day(MONDAY))
    test_log = write_flow_log(tmp_path / "test", create_scanned_day())
    run = vedette.train(training_log)
    configured_model = vedette.train(training_log, home_net=[f"{PUBLIC_PREFIX}.0/24"]).model
    events = list(vedette.watch(run.model, test_log, once=True))
    assert events == list(vedette.watch(configured_model, test_log, once=True))
    scan_event = next(event for event in events if event["src_ip"] == EXTERNAL_HOST)
    assert get_alert_metadata(scan_event, "direction") == "inbound"
    assert run.model.predict(test_log).equals(configured_model.predict(test_log))
    for model in (run.model, *run.sites.values()):
        model.save(tmp_path / "model")
        assert PUBLIC_PREFIX.encode() not in (tmp_path / "model").read_bytes()


def test_later_estimate_does_not_change_a_resolved_chunk():
    engine = DetectionEngine()
    chunks = [
        next(engine.resolve_chunks(get_benign_flows(network_prefix=prefix)[:500], {}))
        for prefix in ("10.1.0", PUBLIC_PREFIX)
    ]
    addresses = encode_addresses(pl.Series([f"{PUBLIC_PREFIX}.2"]))
    is_local = [chunk.batch.home_network.contains_addresses(addresses).item() for chunk in chunks]
    assert is_local == [False, True]


def test_estimate_survives_restart_and_model_reload():
    model_file = get_traffic_model().model_file
    before, after = DetectionEngine(model_file), DetectionEngine(model_file)
    before.process_batch(get_benign_flows(network_prefix=PUBLIC_PREFIX)[:500])
    after.restore_state(before.export_state())
    after.set_model(model_file)
    alerts = after.process_batch(
        synthetic.generate_port_scan(
            create_seeded_rng(), TUESDAY, EXTERNAL_HOST, f"{PUBLIC_PREFIX}.2"
        )
    )
    assert {alert.incident.direction for alert in alerts} == {"inbound"}


@pytest.mark.parametrize(
    "command",
    [
        "train {log}",
        "calibrate {model} {log}",
        "watch {model} {log} --once",
        "predict {model} {log}",
    ],
)
def test_unidentifiable_home_network_causes_one_warning(cli, model_path, tmp_path, command):
    log = write_flow_log(
        tmp_path / "conn.log", create_connections([f"{PUBLIC_PREFIX}.7"] * 3000, EXTERNAL_HOST)
    )
    arguments = [*command.format(log=log, model=model_path).split(), "-o", tmp_path / "out.csv"]
    assert cli(*arguments).err.count("--home-net") == 1


def test_home_net_accepts_an_interface_address(tmp_path):
    log = write_flow_log(tmp_path / "conn.log", create_scanned_day())
    cidr_events, interface_events = (
        list(
            vedette.watch(
                get_traffic_model(), log, once=True, home_net=f"{PUBLIC_PREFIX}.{host}/24"
            )
        )
        for host in (0, 77)
    )
    assert cidr_events == interface_events != []


def test_configured_network_disables_estimation_and_warns_of_mismatch(tmp_path, caplog):
    log = write_flow_log(
        tmp_path / "conn.log", get_benign_flows(network_prefix=PUBLIC_PREFIX)[:2000]
    )
    list(vedette.watch(get_traffic_model(), log, once=True, home_net=HOST))
    assert caplog.text.count("--home-net") == 1
    assert f"{PUBLIC_PREFIX}.0/24" not in caplog.text
