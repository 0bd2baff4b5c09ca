"""The incident tracker's work per finding does not grow with the incidents of its host."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from vedette.traffic.detectors.base import Finding, Trigger
from vedette.traffic.incidents.tracker import IncidentTracker


def create_tracker():
    return IncidentTracker({}, has_transfer=lambda finding: False)


def count_alerted_incidents(tracker):
    return len({alert.incident.id for alert in tracker.take_alerts()})


def create_finding(finding_type, index, log_odds):
    entry = SimpleNamespace(key=index, first_seen=0.0, last_seen=0.0, event_count=1)
    row = SimpleNamespace(start=0, end=1, sent_bytes=1, received_bytes=1, port=443)
    row.is_name_resolved = False
    event = {"src_ip": "10.0.0.1", "dest_ip": f"2001:db8::{index}", "dest_port": 443}
    return Finding(
        type=finding_type,
        incident_key=(index, log_odds),
        trigger=Trigger("table", entry, row, event, index, 0.0),
        evidence=[],
        direction="outbound",
        log_odds=log_odds,
    )


def create_findings(finding_type, count):
    """Return `count` discounted channels of one host, and as many findings above the threshold."""
    channels = [create_finding("long_connection", index, 1) for index in range(count)]
    return [
        *(replace(channel, log_odds=-1, undiscounted=channel) for channel in channels),
        *(create_finding(finding_type, index, 2) for index in range(count)),
    ]


def count_executed_lines(tracker, findings):
    """Add `findings` to `tracker`. Unlike a time, the result does not depend on the machine."""
    line_count = 0

    def count_line(_frame, event, _argument):
        nonlocal line_count
        line_count += event == "line"
        return count_line

    previous_function = sys.gettrace()
    sys.settrace(count_line)
    try:
        for finding in findings:
            tracker.add_finding(finding)
    finally:
        sys.settrace(previous_function)
    return line_count


@pytest.mark.parametrize(
    ("finding_type", "is_revoking"),
    [("long_connection", False), ("scan", True), ("lateral_movement", True)],
)
def test_work_is_linear_in_the_incidents_of_a_host(finding_type, is_revoking):
    line_counts = []
    for count in (10, 100):
        tracker = create_tracker()
        line_counts.append(count_executed_lines(tracker, create_findings(finding_type, count)))
        assert count_alerted_incidents(tracker) == count * (1 + is_revoking)
    assert line_counts[1] < 11 * line_counts[0]


def test_one_incident_revokes_more_discounts_than_the_recursion_limit():
    tracker, count = create_tracker(), sys.getrecursionlimit()
    for finding in create_findings("scan", count)[: count + 1]:
        tracker.add_finding(finding)
    assert count_alerted_incidents(tracker) == count + 1
