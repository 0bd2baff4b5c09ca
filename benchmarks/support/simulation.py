"""A simulated federation that runs one round at a time."""

from vedette.config.settings import load_settings
from vedette.federation.algorithm import Participants, RoundLoop
from vedette.io.tables.table import derive_site_names
from vedette.training import simulation
from vedette.training.inputs import read_dataset
from vedette.training.partition import repartition_datasets


class SteppedSimulation(simulation.Simulation):
    def __init__(self, data, **options):
        settings = load_settings(**{"model": "dual-engine", "device": "cpu"} | options)
        dataset = read_dataset(*derive_site_names([data]), data, settings)
        super().__init__(repartition_datasets([dataset], settings), settings)
        preparation = self.preparation
        participants = Participants(preparation.site_row_counts, preparation.site_epochs)
        algorithm_type = self.federation.model.get_algorithm_type(settings)
        algorithm = algorithm_type(self.federation, preparation.spec, participants)
        self.learner = algorithm.learner
        self._loop = RoundLoop(algorithm)
        self._state = self._loop.initialize_state()

    def run_round(self):
        self._state = self._loop.run_round(self._state, len(self._state.history))
