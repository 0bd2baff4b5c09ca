"""A finding's features: its evidence weights and its measurements, and no address or name."""

from collections.abc import Mapping

from vedette.traffic.detectors.base import Finding

type Features = Mapping[str, float]
"""Stores keep these keys, so they never change. A flag is present only if it is set."""


def extract_features(finding: Finding) -> dict[str, float]:
    """Return no features for a trained model's finding, which has its own threshold."""
    if finding.origin != "detector":
        return {}
    features = {name: float(weight) for name, weight, _ in finding.evidence}
    features[f"is_{finding.direction}"] = 1.0
    flow, channel = finding.trigger.row, finding.trigger.entry
    match finding.type:
        case "beacon":
            features["period_seconds"], features["jitter"] = channel.period, channel.jitter
            features["median_bytes"] = channel.median_size
            features["size_deviation"] = channel.size_deviation
        case "long_connection":
            byte_count = flow.sent_bytes + flow.received_bytes
            features["bytes_per_second"] = byte_count / (flow.end - flow.start)
        case "upload":
            features["surplus_bytes"] = channel.surplus_bytes
        case _:
            return features
    features["port"] = flow.port
    if finding.domain and not flow.is_unresolved:
        features["is_named"] = 1.0
    if flow.is_name_resolved:
        features["is_name_resolved"] = 1.0
    return features
