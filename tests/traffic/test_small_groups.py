"""What a networked site's readable replies show of a single flow, on synthetic logs."""

import numpy as np
import pytest
from interception import record_replies, use_network_protections
from small_groups import find_disclosures
from traffic.traffic_fixtures import HOST, HOUR, MONDAY, get_benign_flows, train_traffic_run

from vedette.features.statistics import BIN_EDGES, find_last_bins
from vedette.traffic import synthetic
from vedette.traffic.detectors.baseline import BaselineLayout

UPLOAD_BYTES = 3e9
LAYOUT = BaselineLayout.create_default()


def list_site_flows(site_count, upload_count, follow_up_count):
    """The first site uploads once to each of some servers, and then polls them with small flows."""
    times = MONDAY + 2 * HOUR + 300 * np.arange(1 + follow_up_count)
    sent_bytes = np.where(times == times[0], UPLOAD_BYTES, 200)
    uploads = [
        synthetic.create_flows(
            times, sent_bytes, 200, src_ip=HOST, dest_ip=f"203.0.113.{index + 1}", dest_port=443
        )
        for index in range(upload_count)
    ]
    first, *others = (get_benign_flows(MONDAY + 600 * n, f"10.{n + 1}.0") for n in range(3))
    return [synthetic.merge_by_end_time([first, *uploads]), *others][:site_count]


def find_highest_upload(messages):
    """Return the highest upload level that the coordinator reads in any site's `count_peaks`."""
    levels = []
    for _, query, reply in messages:
        if query.name == "count_peaks":
            figures = reply.arrays.get("limit_quantiles")
            peaks = BIN_EDGES[find_last_bins(reply.arrays["all"])] if figures is None else figures
            levels.append(peaks.reshape(LAYOUT.shape)[:, -1].max())
    return max(levels)


@pytest.mark.parametrize(("site_count", "upload_count"), [(2, 4), (3, 4), (3, 5)])
def test_upload_level_is_sent_only_if_five_pairs_reach_it(monkeypatch, site_count, upload_count):
    use_network_protections(monkeypatch)
    messages = record_replies(monkeypatch)
    train_traffic_run(*list_site_flows(site_count, upload_count, follow_up_count=40), adapt=False)
    assert (find_highest_upload(messages) > UPLOAD_BYTES / 10) == (upload_count == 5)
    assert find_disclosures(messages) == (set(), set())


def test_row_counts_do_not_show_a_few_excluded_outliers(monkeypatch):
    use_network_protections(monkeypatch)
    messages = record_replies(monkeypatch)
    train_traffic_run(*list_site_flows(3, upload_count=1, follow_up_count=0), adapt=False)
    before, after = (
        reply.arrays["size of rows"].sum()
        for site_name, _, reply in messages
        if site_name == "site-0" and "size of rows" in reply.arrays
    )
    assert before - after == 5
