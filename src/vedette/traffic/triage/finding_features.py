"""The features of stored incidents, from which their verdicts teach a ranker."""

import json
from dataclasses import replace

from vedette.traffic.incidents.incident import Incident
from vedette.traffic.triage.database import Store, has_table
from vedette.traffic.triage.records import Label, StoredIncident


def write_features(store: Store, incident: Incident) -> None:
    """The first write creates the table, so a store that lacks it needs no migration."""
    store.execute(
        "CREATE TABLE IF NOT EXISTS features (incident_id INTEGER PRIMARY KEY "
        "REFERENCES incidents ON DELETE CASCADE, features TEXT NOT NULL) STRICT"
    )
    values = incident.id, json.dumps(incident.features)
    store.execute("INSERT OR REPLACE INTO features VALUES (?, ?)", values)


def list_judged_incidents(store: Store) -> list[tuple[Incident, Label]]:
    """Return the incidents that have their own verdict, the latest verdict last."""
    features = "'{}'"
    if has_table(store, "features"):
        features = f"coalesce((SELECT features FROM features WHERE incident_id = id), {features})"
    rows = store.execute(
        f"SELECT *, {features} AS features FROM incidents "
        "WHERE state IN ('benign', 'malicious') ORDER BY verdict_id"
    )
    return [
        (
            replace(StoredIncident.from_row(row).incident, features=json.loads(row["features"])),
            row["state"],
        )
        for row in rows
    ]
