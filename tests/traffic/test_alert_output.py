"""EVE events, the alert log and the terminal table."""

import json
import re
from dataclasses import replace
from datetime import datetime

import pytest
from traffic.traffic_fixtures import (
    HOST,
    TUESDAY,
    create_scan_flows,
    write_flow_log,
)

from vedette.cli.display import print_alerts
from vedette.traffic.engine import DetectionEngine
from vedette.traffic.incidents.types import INCIDENT_TYPES
from vedette.traffic.watch.eve import AlertLog, compute_community_id, create_eve_event


@pytest.fixture(scope="module")
def alert():
    return DetectionEngine().process_batch(create_scan_flows(HOST, 3))[0]


def modify_incident(alert, **fields):
    return alert._replace(incident=replace(alert.incident, **fields))


# The values are those of Corelight's `communityid` package, the reference implementation.
@pytest.mark.parametrize(
    ("flow", "expected"),
    [
        (("10.0.0.1", 10, "10.0.0.2", 20, 6), "1:9j2Dzwrw7T9E+IZi4b4IVT66HBI="),
        (("127.0.0.1", 1234, "10.0.0.1", 80, 6), "1:mgRgpIZSu0KHDp/QrtcWZpkJpMU="),
        (("fe80::9", 546, "fe80::1", 547, 17), "1:LwlrxxT+rCrevH84gBDxnjT2HBw="),
        (("10.0.0.9", 8, "10.0.0.1", 0, 1), "1:Oc8V53+VyAtwe+q2dsNIaKJNtI0="),
        (("10.0.0.9", 3, "10.0.0.1", 13, 1), "1:aMSPckqiwBaASevsfe7jy+zGgmo="),
        (("fe80::9", 135, "fe80::1", 136, 58), "1:kLvM2Ye8x2nSIHUN7zu/jki5RfA="),
        (("10.0.0.9", 0, "10.0.0.1", 0, 47), "1:SapCeQDx496z5gW0IxiML5v2lEE="),
    ],
)
def test_community_id_matches_reference(flow, expected):
    assert compute_community_id(*flow) == expected


def test_piped_alerts_have_the_eve_fields(cli, model_path, tmp_path):
    log = write_flow_log(tmp_path / "conn.log", create_scan_flows(HOST, 3, 900))
    stdout = cli("watch", model_path, log, "--once", "--sid-base", 1_200_000).out
    events = list(map(json.loads, stdout.splitlines()))
    assert len(events) == 3  # It opens, rises in severity, and grows tenfold.
    for event in events:
        assert re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{6}\+0000", event["timestamp"])
        assert 0 < datetime.fromisoformat(event["timestamp"]).timestamp() - TUESDAY - 3 * 3600 < 45
        assert (event["event_type"], event["src_ip"], event["dest_port"], event["proto"]) == (
            "alert",
            HOST,
            445,
            "TCP",
        )
        assert event["flow_id"] == events[0]["flow_id"] < 2**53
        assert event["community_id"] == compute_community_id(
            HOST, event["src_port"], event["dest_ip"], 445, 6
        )
        metadata = event["alert"].pop("metadata")
        assert all(isinstance(text, str) for texts in metadata.values() for text in texts)
        assert all(key.startswith("vedette_") and type(metadata[key]) is list for key in metadata)
        assert event["alert"] == {
            "action": "allowed",
            "gid": 1,
            "signature_id": 1_200_001,
            "rev": 1,
            "signature": "Vedette: outbound scan",
            "category": "Detection of a Network Scan",
            "severity": 2,
        }


@pytest.mark.parametrize(
    ("proto", "ports", "expected"),
    [
        (1, (8, 0), {"proto": "ICMP", "icmp_type": 8, "icmp_code": 0}),
        (1, (3, 13), {"proto": "ICMP", "icmp_type": 3, "icmp_code": 13}),
        (58, (128, 129), {"proto": "IPv6-ICMP", "icmp_type": 128, "icmp_code": 0}),
        (47, (0, 0), {"proto": "047"}),
    ],
)
def test_port_and_icmp_fields_depend_on_protocol(alert, proto, ports, expected):
    flow = alert.event | {"ip_proto": proto, "src_port": ports[0], "dest_port": ports[1]}
    event = create_eve_event(alert._replace(event=flow))
    assert {key: event[key] for key in event if re.search("proto|port|icmp", key)} == expected


def test_signature_ids_are_unique_and_keep_their_meaning(alert):
    events = [create_eve_event(modify_incident(alert, type=name)) for name in INCIDENT_TYPES]
    kinds = {
        event["alert"]["signature_id"] - 1_900_000: event["alert"]["metadata"]["vedette_kind"][0]
        for event in events
    }
    assert [kinds[offset] for offset in range(len(INCIDENT_TYPES))] == [
        *("unusual flow", "scan", "flood", "repeated connections", "beacon", "upload"),
        *("long_connection", "dns_tunnel", "dga", "lateral_movement", "brute_force", "indicator"),
    ]
    labeled_scan = create_eve_event(modify_incident(alert, type="scan", origin="classifier"))
    assert labeled_scan["alert"]["signature_id"] >= 1_900_100


def test_class_name_is_escaped_for_the_terminal(alert, capsys):
    name = "[bold]\x1b[2J"
    print_alerts(
        [create_eve_event(modify_incident(alert, type=name, origin="classifier", reasons=[name]))]
    )
    stdout = capsys.readouterr().out
    assert stdout.count(r"[bold]\x1b[2J") == 2
    assert "\x1b" not in stdout


def test_alert_log_handles_truncated_line_and_rotation(tmp_path):
    path = tmp_path / "alerts.json"
    path.write_text('{"n":1}\n{"n":')
    log = AlertLog(path)
    log.append_events([{"n": 1}, {"n": 2}])
    assert path.rename(tmp_path / "old").read_text() == '{"n":1}\n{"n":\n{"n":2}\n'
    log.append_events([{"n": 3}])
    assert path.read_text() == '{"n":3}\n'


def test_allow_list_accepts_file_with_comments(cli, model_path, tmp_path):
    log = write_flow_log(
        tmp_path / "conn.log",
        *(create_scan_flows(f"10.1.{n}.9", n) for n in range(4)),
    )
    (tmp_path / "allow").write_text("\ufeff# Scanners\r\n10.1.1.0/24  # ours\r\n\r\n10.1.2.9")
    stdout = cli(
        "watch", model_path, log, "--once", "--allow", tmp_path / "allow", "--allow", "10.1.3.9"
    ).out
    assert {json.loads(line)["src_ip"] for line in stdout.splitlines()} == {"10.1.0.9"}
