"""Replays a site's findings through each candidate ranking, and selects the best."""

from collections import Counter
from collections.abc import Mapping, Sequence

from vedette.durations import DAY
from vedette.traffic.incidents.incident import Incident
from vedette.traffic.ranking.adoption import Candidate, ReplayCounts
from vedette.traffic.ranking.findings import LabeledFinding
from vedette.traffic.ranking.learned import LearnedRanking

_KINDS_BY_LABEL = {"malicious": "confirmed", "benign": "false", None: "untriaged"}


def replay_findings(
    candidates: Mapping[Candidate, LearnedRanking],
    findings: Sequence[LabeledFinding],
    simulated_attacks: Sequence[Incident],
) -> dict[Candidate, ReplayCounts]:
    """Re-rank the findings, without running the detectors again. `candidates` has "local"."""
    cases = [(incident, _KINDS_BY_LABEL[label]) for incident, label in findings]
    cases += [(incident, "simulated") for incident in simulated_attacks]
    counts = {name: Counter[str]() for name in candidates}
    for incident, kind in cases:
        is_alert = {name: ranking.is_alert(incident) for name, ranking in candidates.items()}
        is_required = is_alert["local"] and kind in ("confirmed", "simulated")
        for name in candidates:
            counts[name][kind] += is_alert[name]
            counts[name]["lost"] += is_required and not is_alert[name]
    return {name: ReplayCounts(**own_counts) for name, own_counts in counts.items()}


def select_candidate(counts: Mapping[Candidate, ReplayCounts], alert_budget: float) -> Candidate:
    """Return the best of those that are no worse than "local". The first wins a tie.

    `alert_budget` limits the untriaged incidents that a candidate may add.
    """
    local = counts["local"]
    eligible = [
        name
        for name, own in counts.items()
        if not own.lost
        and own.false <= local.false
        and own.untriaged <= local.untriaged + alert_budget
    ]
    # Neither other count ranks them: an earlier ranking would then outlive a corrected verdict.
    return max(eligible, key=lambda name: (counts[name].confirmed, -counts[name].false))


def count_days(incidents: Sequence[Incident]) -> float:
    """Return the days that `incidents` span, and at least 1."""
    start_time = min((incident.first_seen for incident in incidents), default=0)
    return max([1, *((incident.last_seen - start_time) / DAY for incident in incidents)])
