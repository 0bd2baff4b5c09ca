"""The shared ranking among sites in this process, without the rest of a training run."""

from dataclasses import replace

from benchmarks.support.prevalence import PrevalenceFederation
from vedette.config.settings import load_settings
from vedette.traffic.logs.sensor import SensorBatch
from vedette.traffic.prevalence.inventory import collect_domain_inventory
from vedette.traffic.ranking.site_ranking import SiteRanking


def collect_inventory(telemetry):
    return collect_domain_inventory([SensorBatch(telemetry.flows, telemetry.events)])


def create_site(name, incidents, get_label=None):
    """`get_label(name, incident)` replaces the labels that the logs have."""
    labeled = [
        replace(item, logged_label=get_label and get_label(name, item)) for item in incidents
    ]
    return SiteRanking(name, load_settings(), (), lambda: labeled, has_labels=True)


def federate_rankings(inventories, get_label=None, previous_tables=None):
    """Return the ranking that each site adopts when only the other sites have labels."""
    labeled, unlabeled = (
        {name: create_site(name, own.incidents, function) for name, own in inventories.items()}
        for function in (get_label, None)
    )
    votes = {name: site.cast_votes(True) for name, site in labeled.items()}

    def count_domains(sites):
        findings = {name: site.logged_findings for name, site in sites.items()}
        return PrevalenceFederation(inventories, previous_tables, findings=findings).count_domains()

    tables, rankings = count_domains(labeled), {}
    for name, site in unlabeled.items():
        table = tables.get(name)
        if table and any(label for _, label in labeled[name].logged_findings):
            table = count_domains(labeled | {name: site})[name]
        rankings[name], _ = site.select_ranking(sum(votes.values()) - votes[name], table)
    return rankings
