"""One site cannot raise the shared baseline or thresholds until attacks go undetected."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from interception import intercept_replies, use_network_protections
from traffic.traffic_fixtures import (
    HOST,
    MONDAY,
    create_sweep_flows,
    get_benign_flows,
    list_incident_types,
    train_traffic_run,
    write_flow_log,
)

from vedette.federation.protections.robust.protection import apply_quantile_limit
from vedette.federation.protections.summaries.suppression import map_arrays
from vedette.federation.query import QuantileLimit
from vedette.section import Section

SITE_FLOWS = [get_benign_flows(MONDAY + 600 * n, f"10.{n}.0") for n in range(3)]


def move_to_last_bin(counts):
    moved = np.zeros_like(counts)
    moved[..., -1] = np.maximum(counts.sum(axis=-1), 100)
    return moved if counts.shape[-1] > 1 else counts


def detect_scan(model, directory):
    scan = write_flow_log(directory / "scan.log", create_sweep_flows(HOST, 3, host_count=250))
    return list_incident_types(model, scan)


@pytest.mark.parametrize("query_name", ["count_peaks", "count_scores", "replay"])
def test_inflated_counts_are_limited_and_their_site_is_flagged(monkeypatch, tmp_path, query_name):
    def rewrite_reply(host, query, site_name, reply):
        if (site_name, query.name) == ("site-2", query_name):
            return Section(
                {}, {key: move_to_last_bin(counts) for key, counts in reply.arrays.items()}
            )
        return None

    intercept_replies(monkeypatch, rewrite_reply)
    run = train_traffic_run(*SITE_FLOWS, adapt=False)
    assert detect_scan(run.model, tmp_path) == {"scan"}
    assert list(run.metrics["standing_out"]) == ["site-2"]
    assert (
        detect_scan(
            train_traffic_run(*SITE_FLOWS, adapt=False, aggregate="mean").model,
            tmp_path,
        )
        == set()
    )


@pytest.mark.parametrize("query_name", ["count_peaks", "count_scores", "replay"])
def test_inflated_counts_are_limited_in_a_secure_sum(monkeypatch, tmp_path, query_name):
    def rewrite_reply(query, site_name, reply):
        if (site_name, query.name) == ("site-2", query_name):
            return Section({}, map_arrays(move_to_last_bin)(reply.arrays))
        return None

    use_network_protections(monkeypatch, rewrite_reply)
    run = train_traffic_run(*SITE_FLOWS, adapt=False)
    assert "sum_summary" in run.metrics["sent"]["kinds"]
    assert detect_scan(run.model, tmp_path) == {"scan"}
    assert list(run.metrics["standing_out"]) == ["site-2"]


def test_each_flag_counts_the_levels_that_its_site_exceeds():
    site_levels = {"a": [100, 1, 1, 1], "b": [1, 100, 100, 1], "c": [1, 1, 1, 100]}
    site_levels = {name: np.array(levels) for name, levels in site_levels.items()}
    limit = QuantileLimit("baseline", {}, np.arange(101), lambda *_: np.full(4, 100))
    reasons = {}
    reported_counts = SimpleNamespace(settings=None, flag_site=reasons.setdefault)
    apply_quantile_limit({}, site_levels, limit, reported_counts)
    counts = {name: re.findall(r"\d+", reason)[:2] for name, reason in reasons.items()}
    assert counts == {"a": ["1", "4"], "b": ["2", "4"], "c": ["1", "4"]}


def test_limits_do_not_affect_honest_sites():
    bounded, plain = (
        train_traffic_run(*SITE_FLOWS, adapt=False, aggregate=rule) for rule in ("bounded", "mean")
    )
    assert bounded.metrics["standing_out"] == {}
    for name in ("traffic", "calibration"):
        np.testing.assert_equal(
            *(vars(run.model.model_file.extra_sections[name]) for run in (bounded, plain))
        )
