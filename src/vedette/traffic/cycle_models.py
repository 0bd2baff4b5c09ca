"""The traffic models that a standing site derives outside a run."""

from collections.abc import Sequence
from dataclasses import replace

from vedette.storage.model_file import ModelFile
from vedette.traffic.prevalence.table import PrevalenceTable
from vedette.traffic.ranking.site_ranking import remove_site_sections
from vedette.traffic.scorer import TrafficConfig


def localize_received_model(
    shared: ModelFile, home_net: Sequence[str]
) -> tuple[ModelFile, ModelFile]:
    """Return a global model without what only a site may add, and a copy for the site's network."""
    shared = remove_site_sections(shared)
    config = TrafficConfig.from_model_file(shared)
    return shared, replace(config, home_net=list(home_net) or config.home_net).store_in(shared)


def update_domain_ages(deployed: ModelFile, latest: ModelFile) -> ModelFile:
    """Return `deployed` with the first-seen times of `latest`, and nothing else of it.

    After a rollback, the next cycle continues from this. Continuing from `latest` could restore
    what was rolled back, and continuing from `deployed` would lose the time in between.
    """
    if not (ages := PrevalenceTable.from_model_file(latest)):
        return deployed
    return ages.copy_levels(PrevalenceTable.from_model_file(deployed)).store_in(deployed)
