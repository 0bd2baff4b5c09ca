"""The built-in incident types, and what other tools and the ranking know about each."""

from typing import Literal, NamedTuple

DISCOUNTED_TYPES = ("beacon", "long_connection")
"""Other sites can keep only these below the alert threshold. Uploads are excluded, because the
storage services that receive stolen data are popular."""

type Origin = Literal["detector", "baseline", "classifier"]
"""A built-in detector, or a part of a trained model. A classifier's types are its classes."""


class IncidentType(NamedTuple):
    signature_offset: int
    """From the base signature ID. Users' filters depend on it, so it never changes."""
    category: str
    """Suricata's."""
    technique: str | None
    """In MITRE ATT&CK."""
    impact: float
    """From 0 to 1: how strongly a true incident implies that its source is compromised."""
    eve_name: str | None = None
    """The spelling in EVE events, if it is not the type's name."""


_BAD_TRAFFIC = "Potentially Bad Traffic"
_COMMAND_AND_CONTROL = "Malware Command and Control Activity Detected"

INCIDENT_TYPES = {
    "anomaly": IncidentType(0, _BAD_TRAFFIC, None, 0.5, "unusual flow"),
    "scan": IncidentType(1, "Detection of a Network Scan", "T1046", 0.7),
    "flood": IncidentType(2, "Attempted Denial of Service", "T1498", 0.7),
    "repeated_connections": IncidentType(3, _BAD_TRAFFIC, None, 0.5, "repeated connections"),
    "beacon": IncidentType(4, _COMMAND_AND_CONTROL, "T1071", 1.0),
    "upload": IncidentType(5, "Potential Corporate Privacy Violation", "T1048", 0.7),
    "long_connection": IncidentType(6, _COMMAND_AND_CONTROL, "T1219", 0.8),
    "dns_tunnel": IncidentType(7, _COMMAND_AND_CONTROL, "T1071.004", 1.0),
    "dga": IncidentType(8, _COMMAND_AND_CONTROL, "T1568.002", 1.0),
    "lateral_movement": IncidentType(9, "Attempted Administrator Privilege Gain", "T1021", 1.0),
    "brute_force": IncidentType(10, "Attempted User Privilege Gain", "T1110", 0.8),
    "indicator": IncidentType(11, _COMMAND_AND_CONTROL, None, 1.0),
}
OTHER_TYPE = IncidentType(-1, "Misc Attack", None, 0.9)
"""A labeled class, or a plugin's type. Its signature ID is a hash of its name."""
