import numpy as np
import pytest

from benchmarks.scenarios.attacks import ATTACKS, AttackContext
from benchmarks.scenarios.detections import Detection, evaluate_attack, run_vedette
from benchmarks.scenarios.ground_truth import Endpoints
from benchmarks.scenarios.rita import compute_beacon_scores, run_rita
from vedette.durations import DAY
from vedette.traffic.synthetic import Office, command_and_control
from vedette.traffic.synthetic.command_and_control import BeaconProfile, TunnelProfile

OFFICE = Office()
CLIENT = OFFICE.clients[0]
HOST, START = CLIENT.address, OFFICE.start_time
NAME, SERVER = "api.implant.invalid", "203.0.113.7"


def create_detection(source=HOST, destination=SERVER, domain=None, **fields):
    return Detection("beacon", source, destination, domain, 0.9, ())._replace(**fields)


def simulate_beacon(client=CLIENT, server=NAME, **options):
    profile = BeaconProfile(period_seconds=300)
    rng = np.random.default_rng(0)
    return command_and_control.simulate_beacon(rng, START, client, server, profile, **options)


def list_rita_findings(telemetry):
    detections = run_rita(telemetry, time_range=(START, OFFICE.end_time)).detections
    return [(detection.type, detection.source, detection.domain) for detection in detections]


def test_rita_scores_a_perfect_beacon_as_one():
    times = np.arange(0, DAY, 60)
    assert compute_beacon_scores(times, [500] * len(times), 0, DAY) == (1, 1, 1, 1)


def test_rita_scores_match_a_manual_calculation():
    # The intervals have quartiles 15, 30 and 75, and the sizes 100, 100 and 100.
    scores = compute_beacon_scores([0, 10, 30, 60, 110, 210], [100] * 6, 0, DAY)
    assert scores == pytest.approx(((1 - 30 / 60 + 1 - 20 / 30) / 2, 1, 0, 0))


@pytest.mark.parametrize(
    ("hour_count", "histogram_score", "duration_score"), [(5, 0, 0), (9, 0, 0.75), (12, 1, 1)]
)
def test_rita_scores_depend_on_hours_covered(hour_count, histogram_score, duration_score):
    times = np.arange(0, 3600 * hour_count, 60)
    scores = compute_beacon_scores(times, [500] * len(times), 0, DAY)
    assert scores[2:] == (histogram_score, duration_score)


def test_rita_keys_a_beacon_by_name_and_skips_internal_pairs():
    expected = [("beacon", HOST, NAME)]
    assert list_rita_findings(simulate_beacon(address_count=8)) == expected
    assert list_rita_findings(simulate_beacon(CLIENT._replace(proxy=OFFICE.proxy))) == expected
    assert list_rita_findings(simulate_beacon(server=SERVER)) == [("beacon", HOST, None)]
    assert list_rita_findings(simulate_beacon(server=OFFICE.file_server)) == []


@pytest.mark.parametrize("excess", [-1, 0])
def test_rita_lists_one_hour_and_100_subdomains(excess):
    rng = np.random.default_rng(0)
    profile = TunnelProfile(
        query_count=100 + excess, interval_seconds=1, min_length=20, max_length=20
    )
    tunnel = command_and_control.simulate_dns_tunnel(rng, START, CLIENT, "t.test", profile)
    session = command_and_control.simulate_long_connection(rng, START, CLIENT, NAME, 3600 + excess)
    expected = [("dns_tunnel", HOST, "t.test"), ("long_connection", HOST, NAME)]
    assert list_rita_findings(tunnel) + list_rita_findings(session) == ([] if excess else expected)


@pytest.mark.parametrize(
    ("endpoints", "detection", "is_match"),
    [
        (Endpoints(HOST, SERVER), create_detection(), True),
        (Endpoints(HOST, SERVER), create_detection(source=None), True),
        (Endpoints(HOST, SERVER), create_detection(destination=None), True),
        (Endpoints(HOST, SERVER), create_detection(source="10.9.9.9"), False),
        (Endpoints(HOST, SERVER), create_detection(destination="203.0.113.8"), False),
        (Endpoints(HOST, SERVER), create_detection(destination=None, domain=NAME), False),
        (Endpoints(HOST, domain=NAME), create_detection(domain="implant.invalid"), True),
        (Endpoints(HOST, domain=NAME), create_detection(domain="api.other.invalid"), False),
        (Endpoints(HOST), create_detection(source=None), False),
        (Endpoints(None, SERVER), create_detection(source=None, destination=None), False),
    ],
)
def test_endpoints_match_only_the_same_parties(endpoints, detection, is_match):
    assert endpoints.matches_detection(detection) == is_match


def test_wrong_type_or_finding_is_not_an_incident():
    detections = [create_detection(type="flood", alert_time=5), create_detection(is_alert=False)]
    outcome = evaluate_attack(detections, Endpoints(HOST, SERVER), ("beacon",), 0)
    assert outcome == (False, True, None, detections)


def test_delay_is_that_of_the_first_alert():
    analysis = run_vedette(simulate_beacon(server=SERVER))
    outcome = evaluate_attack(analysis.detections, Endpoints(HOST, SERVER), ("beacon",), START)
    assert 600 < outcome.delay_seconds < DAY / 2
    assert analysis.hosts == [HOST]


def test_each_attack_involves_its_host_within_the_day():
    context = AttackContext(CLIENT, START, DAY, NAME, SERVER, OFFICE.proxy)
    for attack in ATTACKS:
        telemetry, endpoints = attack.simulate(np.random.default_rng(0), context)
        assert HOST in endpoints, attack.name
        assert telemetry.flows["ts"].is_between(START - 1, OFFICE.end_time + 9).all(), attack.name
