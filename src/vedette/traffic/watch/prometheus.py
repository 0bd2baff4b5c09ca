"""Prometheus metrics of the monitor status."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import InfoMetricFamily as Info
from prometheus_client.registry import Collector

from vedette.io import metrics_server
from vedette.traffic.watch.eve import SEVERITY_BY_DIRECTION
from vedette.traffic.watch.status import MonitorStatus


def serve_metrics(status: MonitorStatus, address: str) -> AbstractContextManager[None]:
    return metrics_server.serve_metrics(_StatusCollector(status), address)


class _StatusCollector(Collector):
    def __init__(self, status: MonitorStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        alert_counts = {
            severity: status.alert_counts[severity] for severity in SEVERITY_BY_DIRECTION.values()
        }
        yield Counter("vedette_flows", "Flows read.", status.flows)
        yield Counter(
            "vedette_late_events", "Records analyzed out of time order.", status.late_event_count
        )
        yield Counter("vedette_flagged_flows", "Flows above threshold.", status.flagged_flow_count)
        yield Counter("vedette_incidents", "Incidents reported.", status.incident_count)
        yield _create_labeled_counter(
            "vedette_alerts", "Alerts, including updates.", "severity", alert_counts
        )
        yield _create_labeled_counter(
            "vedette_malformed", "Malformed records skipped.", "reason", status.malformed
        )
        yield _create_labeled_counter(
            "vedette_evictions", "Entries evicted from state.", "table", status.eviction_counts
        )
        yield Counter("vedette_models_loaded", "Models loaded.", status.model_load_count)
        if status.model_id:
            yield Info("vedette_model", "The federation's model in use.", {"id": status.model_id})
        yield Gauge("vedette_behind_bytes", "Unread bytes in the log.", status.lag_bytes)
        yield Gauge("vedette_log_time_seconds", "End time of the latest flows.", status.log_time)
        yield Gauge(
            "vedette_incidents_last_day",
            "Incidents in the last 24 hours of log time.",
            len(status.recent_incident_times),
        )
        yield Gauge("vedette_incident_budget", "The model's alerts per day.", status.alerts_per_day)
        yield Gauge(
            "vedette_drift", "1 if the last day far exceeds the budget.", status.is_drifting
        )


def _create_labeled_counter(
    name: str, description: str, label_name: str, counts: Mapping[Any, int]
) -> Metric:
    counter = Counter(name, description, labels=[label_name])
    for label_value, count in counts.items():
        counter.add_metric([str(label_value)], count)
    return counter
