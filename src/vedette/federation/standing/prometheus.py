"""Prometheus metrics of a standing coordinator or site."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import InfoMetricFamily as Info
from prometheus_client.registry import Collector

from vedette.federation.standing.status import Status, find_last_ended_cycle, read_status
from vedette.federation.standing.store import CycleStore

_PREFIX = "vedette_federation_"


class StatusCollector(Collector):
    """Reads the directory on each scrape, so it shares no state with the service's thread."""

    def __init__(self, store: CycleStore) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        status = read_status(self._store, is_running=True)
        cycles, current_id = status["cycles"], status["current_id"]
        finished_times = [cycle["ended_at"] for cycle in cycles if cycle["state"] == "finished"]
        last_cycle = find_last_ended_cycle(status)
        gauges = {
            "cycle_running": (
                "1 during a cycle.",
                any(cycle["state"] == "running" for cycle in cycles),
            ),
            "last_cycle_failed": (
                "1 if the latest cycle failed.",
                last_cycle and last_cycle["state"] == "failed",
            ),
            "last_success_time_seconds": (
                "End of the latest finished cycle.",
                max(finished_times, default=None),
            ),
            "next_cycle_time_seconds": ("Start of the next cycle.", status.get("next_cycle_time")),
            "model_pinned": (
                "1 after a rollback, until --unpin.",
                status["is_pinned"] or status.get("is_federation_pinned", False),
            ),
            "connected": ("1 if the site is connected.", status.get("is_connected")),
            "quorum": ("Sites that a cycle needs.", status.get("quorum")),
            "certificate_expiry_time_seconds": (
                "Expiry of the site's certificate.",
                status.get("certificate_expiry_time"),
            ),
            "authority_expiry_time_seconds": (
                "Expiry of the CA's certificate.",
                status.get("authority_expiry_time"),
            ),
        }
        for name, (description, value) in gauges.items():
            if value is not None:
                yield Gauge(_PREFIX + name, description, value)
        if current_id:
            yield Info(f"{_PREFIX}model", "The current model.", {"id": current_id})
        if "sites" in status:
            yield from _collect_site_gauges(status)


def _collect_site_gauges(status: Status) -> Iterator[Metric]:
    descriptions = {
        "site_connected": "1 if the site is connected.",
        "site_up_to_date": "1 if the site reports the current model.",
        "site_certificate_expiry_time_seconds": "Expiry date of the site's latest certificate.",
    }
    gauges = [Gauge(_PREFIX + name, text, labels=["site"]) for name, text in descriptions.items()]
    for site_name, site in status["sites"].items():
        is_up_to_date = site["model_id"] == status["current_id"]
        values = site["is_connected"], is_up_to_date, site["certificate_expiry_time"]
        for gauge, value in zip(gauges, values, strict=True):
            gauge.add_metric([site_name], value)
    yield from gauges
