"""A whole federation in one process."""

from collections.abc import Callable, Sequence

from vedette.config.settings import Settings
from vedette.federation.algorithm import TrainingState
from vedette.federation.checkpoint import Checkpoint
from vedette.federation.coordinator import Federation
from vedette.federation.dataset import SiteDataset
from vedette.federation.host import SiteHost
from vedette.federation.transport import MeteredTransport, Transport
from vedette.training.domain import get_domain_training
from vedette.training.pipeline import TrainingResult, fit_parameters, train_model
from vedette.training.preparation import prepare_federation


class Simulation:
    """Hosts the sites and runs the preparation when it is created."""

    def __init__(
        self,
        datasets: Sequence[SiteDataset],
        settings: Settings,
        checkpoint: Checkpoint | None = None,
        decorate: Callable[[SiteHost], Transport] | None = None,
    ) -> None:
        """`decorate` wraps the transport between the sites and the coordinator."""
        self.checkpoint, self.domain = checkpoint, get_domain_training(datasets[0].domain_name)
        settings = self.domain.resolve_model(settings)
        self.host = host = self.domain.host_sites(datasets, settings)
        if checkpoint:
            host.protections.restore_before_preparation(list(host.sites.values()), checkpoint.load)
        self.metered_transport = MeteredTransport(decorate(host) if decorate else host)
        self.federation = Federation(
            self.metered_transport, settings, self.domain.queries, is_simulated=True
        )
        self.preparation = prepare_federation(self.federation, self.domain)

    def train_model(self, measures_gain: bool = True) -> TrainingResult:
        """With `measures_gain`, each site also trains local-only models for comparison."""
        return train_model(
            self.federation, self.domain, self.preparation, self.checkpoint, measures_gain
        )

    def run_rounds(self) -> TrainingState:
        """Train the parameters only, without calibrating or evaluating the model."""
        _, training_state = fit_parameters(self.federation, self.preparation, self.checkpoint)
        assert training_state
        return training_state
