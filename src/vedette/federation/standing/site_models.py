"""`SiteModels`: keeps a site's stored models in step with the coordinator's announcements."""

from collections.abc import Callable, Sequence

from vedette.errors import BadMessageError
from vedette.federation.standing.history import CycleRecord, History
from vedette.federation.standing.store import CycleStore
from vedette.progress import logger
from vedette.section import Sections
from vedette.storage.lineage import Lineage
from vedette.storage.model_file import ModelFile, validate_model_sections

type ModelLocalizer = Callable[[ModelFile], tuple[ModelFile, ModelFile]]
"""Returns the global model as the site stores it, and the one that it uses until it has its own."""


class SiteModels:
    def __init__(self, store: CycleStore, site_name: str, localize_model: ModelLocalizer) -> None:
        self._store, self._site_name, self._localize_model = store, site_name, localize_model

    def store_received_model(self, sections: Sections, model_ids: Sequence[str]) -> None:
        """Store the model of a cycle that the site did not finish, which is `model_ids[0]`.

        The site keeps its own model of the nearest ancestor, since that is calibrated to it.
        """
        model_id, store = model_ids[0], self._store
        try:
            validate_model_sections(sections)
            shared, own = self._localize_model(ModelFile.from_sections(sections))
            lineage = Lineage.from_model_file(shared)
        except Exception as error:  # Untrusted sections can cause any exception.
            raise BadMessageError(f"its model is invalid ({error})") from None
        if not lineage or lineage.id != model_id:
            raise BadMessageError(f"its model does not have the id {model_id!r}")
        with store.edit_history() as history:
            cycle = history.open_cycle(model_id)
            if cycle.has_model:
                return
            ancestors = filter(None, map(history.find_cycle, model_ids[1:]))
            ancestor = next(
                (item for item in ancestors if item.trained_id and not item.is_rolled_back), None
            )
            if ancestor:
                own = ModelFile.load(store.get_model_path(ancestor.id, self._site_name))
            own.save(store.get_model_path(model_id, self._site_name))
            shared.save(store.get_model_path(model_id))
            history.end_cycle(model_id, has_model=False, error=None)
            cycle.started_at = lineage.created_at  # The site may have been offline until now.
            cycle.has_model, cycle.trained_id = True, ancestor.trained_id if ancestor else None

    def deploy_model(self, model_id: str) -> None:
        """Make the federation's model current, if the site has it and has not pinned another."""
        history = self._store.load_history()
        cycle = history.find_cycle(model_id)
        if history.is_pinned or history.current_id == model_id or not (cycle and cycle.has_model):
            return
        with self._store.edit_history() as history:
            if (cycle := history.open_cycle(model_id)).has_model:
                history.offer_model(cycle)
        if history.current_id == model_id:
            own_model = {None: "a copy of it", model_id: "of the same cycle"}.get(
                cycle.trained_id, f"still that of cycle {cycle.trained_id}"
            )
            logger.warning(f"Model {model_id} is current. This site's own model is {own_model}.")

    def mark_rolled_back(self, model_ids: Sequence[str]) -> None:
        """Record the coordinator's rollbacks, except of the model that the site has pinned."""

        def list_unmarked_cycles(history: History) -> list[CycleRecord]:
            return [
                cycle
                for cycle in filter(None, map(history.find_cycle, model_ids))
                if not cycle.is_rolled_back and cycle.id != history.current_id
            ]

        if model_ids and list_unmarked_cycles(self._store.load_history()):
            with self._store.edit_history() as history:
                for cycle in list_unmarked_cycles(history):
                    cycle.is_rolled_back = True
