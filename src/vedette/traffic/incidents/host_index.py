"""`HostIndex`: the open incidents of each local host, by how they affect its other incidents."""

from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from vedette.traffic.incidents.open_incident import OpenIncident
from vedette.traffic.incidents.types import DISCOUNTED_TYPES

type Role = Literal["baseline", "detected", "lateral", "implicating", "discounted", "decisive"]
"""A decisive incident revokes the discounts of its source's other incidents."""


class HostIndex:
    """A proxy can have thousands of incidents, so a lookup returns only those of one role."""

    def __init__(self) -> None:
        self._incidents: dict[tuple[str, Role], dict[str, OpenIncident]] = defaultdict(dict)
        self._roles: dict[str, set[Role]] = {}
        """By incident key."""

    def get_incidents(self, host: str, role: Role) -> Collection[OpenIncident]:
        """Return a live view. Copy it before a loop that updates the index."""
        return self._incidents.get((host, role), {}).values()

    def update_incident(self, incident: OpenIncident, attack_ids: Collection[int]) -> None:
        """Add or reindex `incident`. `attack_ids` are the incidents with a malicious verdict."""
        self._set_roles(incident, _find_roles(incident, attack_ids))

    def remove_incident(self, incident: OpenIncident) -> None:
        self._set_roles(incident, set())
        del self._roles[incident.key]

    def _set_roles(self, incident: OpenIncident, roles: set[Role]) -> None:
        previous_roles = self._roles.get(incident.key, set())
        self._roles[incident.key] = roles
        for role in roles - previous_roles:
            self._incidents[incident.host, role][incident.key] = incident
        for role in previous_roles - roles:
            del self._incidents[incident.host, role][incident.key]
            if not self._incidents[incident.host, role]:
                del self._incidents[incident.host, role]


def implicates_source(incident: OpenIncident) -> bool:
    """Return True for an alert that makes its host's administrative connections suspect."""
    is_by_host = incident.source == incident.host
    return incident.is_alerting and is_by_host and incident.type != "lateral_movement"


def _find_roles(incident: OpenIncident, attack_ids: Collection[int]) -> set[Role]:
    if incident.origin == "baseline":
        return {"baseline"}
    # Most false incidents are pollers, or findings that alert only beside a poller.
    is_decisive = incident.type not in DISCOUNTED_TYPES and incident.log_odds >= 0
    conditions: dict[Role, bool] = {
        "detected": True,
        "lateral": incident.type == "lateral_movement",
        "implicating": implicates_source(incident),
        "discounted": incident.discount is not None,
        "decisive": incident.is_alerting and (is_decisive or incident.id in attack_ids),
    }
    return {role for role, is_met in conditions.items() if is_met}
