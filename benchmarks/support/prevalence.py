"""The prevalence protocol among sites in this process, without the rest of a training run."""

from types import SimpleNamespace

from vedette.federation.protections.secure.identity import SiteIdentity
from vedette.traffic.prevalence.coordinator import count_domain_sites
from vedette.traffic.prevalence.participant import PrevalenceParticipant
from vedette.traffic.prevalence.site_domains import SiteDomains
from vedette.traffic.ranking.findings import label_findings


class PrevalenceFederation:
    def __init__(self, inventories, previous_tables=None, identities=None, findings=None):
        """All but `identities` are by site name. `findings` has labels for the incidents."""
        identities = identities or SiteIdentity.create_simulated(len(inventories))
        self.participants = {}
        for (name, inventory), identity in zip(inventories.items(), identities, strict=True):
            if len(inventory.domains):
                own = (
                    findings[name]
                    if findings
                    else label_findings(inventory.incidents or (), (), None)
                )
                domains = SiteDomains(name, inventory, (previous_tables or {}).get(name), own)
                self.participants[name] = PrevalenceParticipant(domains, identity, False)

    def send(self, query, sections, site_names):
        query.validate_request(None, sections)
        sites = [
            SimpleNamespace(name=name, prevalence=self.participants[name]) for name in site_names
        ]
        return query.execute(sites, **sections)

    def count_domains(self):
        """Run the protocol, and return each site's table."""
        self.counted_names = count_domain_sites(self.send, list(self.participants))
        return {name: site.create_table() for name, site in self.participants.items()}
