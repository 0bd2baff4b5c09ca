"""Validates and executes untrusted requests at a site, and persists the site's state."""

from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from vedette.config.settings import Settings
from vedette.errors import BadMessageError, CorruptFileError, PolicyError
from vedette.features.labels import LabelSchema
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE
from vedette.federation.dataset import SiteDataset
from vedette.federation.host import SiteHost
from vedette.federation.network.policy import SitePolicy
from vedette.federation.network.privacy_ledger import open_ledger, store_account
from vedette.federation.network.protocol import Envelope, RunConfig
from vedette.federation.queries.preparation import (
    DESCRIBE,
    SET_ENCODER,
    SET_LABELS,
    SET_SCHEMA,
    SET_SPEC,
    SET_SPLITS,
)
from vedette.federation.query import Query
from vedette.federation.request_validation import RequestContext, expect_model, require_valid
from vedette.federation.splits import Split
from vedette.io.files import write_atomically
from vedette.io.normalization import normalize_column_name
from vedette.progress import logger
from vedette.scoring.domain import DOMAINS, DataDomain, get_domain
from vedette.section import Arrays, Section, Sections
from vedette.storage import container
from vedette.storage.model_file import ModelFile

SITE_STATE_FILE = "memory.safetensors"
_STATE_FILE_TYPE = "site memory"

_CONTEXT_QUERY_NAMES = {SET_LABELS.name, SET_SCHEMA.name, SET_ENCODER.name}
"""The queries whose sections later requests are validated against."""


class SiteSource(Protocol):
    """A site's files, which are read once the run's settings are known."""

    name: str
    policy: SitePolicy
    domain: DataDomain

    def host_site(self, settings: Settings) -> SiteHost: ...


class SiteStateStore:
    """Persists the algorithm's site state, both after and before the latest round.

    A round is requested twice if the coordinator resumes, or if the site crashed before replying.
    """

    def __init__(self, path: Path, run_id: str, session_id: str) -> None:
        self._path = path
        self._run_id = run_id
        self._session_id = session_id
        self._latest = Section({"round": -1})
        self._previous = Section()
        try:
            saved = container.read_container(_STATE_FILE_TYPE, path) if path.exists() else None
        except CorruptFileError as error:
            logger.warning(f"Continuing without the site's saved state. {error}")
            return
        if saved and saved["latest"].metadata["run"] == run_id:
            self._latest = saved["latest"]
            self._previous = saved["before"]

    def load_state(self, completed_round_count: int, request_id: int) -> Arrays:
        """Return the latest state, after rolling it back if its round is being repeated."""
        origin = self._latest.metadata
        if origin["round"] >= completed_round_count and (
            origin["session"] != self._session_id or origin["ticket"] == request_id
        ):
            self._latest = Section({"round": -1}, self._previous.arrays)
        return self._latest.arrays

    def save_state(self, arrays: Arrays, completed_round_count: int, request_id: int) -> None:
        """Persist `arrays` if they are new. Strategies replace their state and never mutate it."""
        if arrays is self._latest.arrays or not (arrays or self._latest.arrays):
            return
        origin = self._latest.metadata
        if origin["round"] != completed_round_count:
            origin = {
                "run": self._run_id,
                "session": self._session_id,
                "round": completed_round_count,
                "ticket": request_id,
            }
            self._previous = Section({}, self._latest.arrays)
        self._latest = Section(origin, arrays)
        sections = {"latest": self._latest, "before": self._previous}
        write_atomically(self._path, container.serialize_container(_STATE_FILE_TYPE, sections))


class Responder:
    """Executes requests within the site's policy. Each connection's `BEGIN_REQUEST` creates one."""

    def __init__(self, source: SiteSource, output_directory: Path, config_section: Section) -> None:
        run_config, run_id = RunConfig.from_section(config_section)
        require_valid(run_config.domain_name in DOMAINS, "its data domain is unknown")
        if run_config.domain_name != source.domain.name:
            raise PolicyError(
                f"The run trains on {get_domain(run_config.domain_name).data_description}, but "
                f"the site has {source.domain.data_description}."
            )
        self._policy = source.policy
        self._output_directory = output_directory
        self._host = source.host_site(self._policy.resolve_settings(run_config.settings))
        self._site = site = self._host.sites[source.name]
        self.settings = site.settings
        self.queries = self._host.queries
        self.is_private = self._host.protections.adds_noise
        self.privacy_ledger = None
        if self.is_private:
            self.privacy_ledger = open_ledger(site, self._policy, run_id, output_directory)
        columns = self._execute_query(self.queries[DESCRIBE.name], {}).metadata["columns"]
        column_types = {normalize_column_name(name): column_type for name, column_type in columns}
        self._context = RequestContext(site, column_types, self.is_private)
        self._executed_names: set[str] = set()
        self._state_store = SiteStateStore(
            output_directory / SITE_STATE_FILE, run_id, run_config.session_id
        )

    def answer_request(self, envelope: Envelope, sections: Sections) -> Section:
        """Validate and execute a request, persist its effects, and return the reply."""
        if not (query := self.queries.get(envelope.request_name)):
            raise BadMessageError("the request is not registered in this run")
        self._check_request_order(query)
        protection_section_names = self._host.protections.request_sections
        request = {
            name: section
            for name, section in sections.items()
            if name not in protection_section_names
        }
        query.validate_request(self._context, request)
        require_valid(
            "shares" in sections or not query.requires_secure_sum,
            "it requires a secure sum, but has no section 'shares'",
        )

        site = self._site
        if query.name == SET_LABELS.name:
            labels = LabelSchema.from_section(request["labels"])
            site.dataset = _unlabel_unknown_classes(site.dataset, labels)
        site.algorithm_state = self._state_store.load_state(
            envelope.completed_round_count, envelope.request_id
        )
        reply = self._execute_query(query, self._host.protections.complete_request(sections))
        if self.privacy_ledger:
            store_account(self.privacy_ledger, site, self._output_directory)
        else:  # Under differential privacy, leaving would itself disclose the row count.
            self._check_remaining_rows(query)
        self._executed_names.add(query.name)
        if query.name in _CONTEXT_QUERY_NAMES:
            self._context.agreed |= request
        self._state_store.save_state(
            site.algorithm_state, envelope.completed_round_count, envelope.request_id
        )
        return reply

    def finish_run(self, sections: Sections) -> tuple[ModelFile, ModelFile]:
        """Validate the final model, and return it with the site's personalized model."""
        require_valid(
            SET_SPEC.name in self._executed_names, f"it was sent before {SET_SPEC.name!r}"
        )
        expect_model()(self._context, sections)
        return self._site.localize_models(ModelFile.from_sections(sections))

    def _execute_query(self, query: Query, sections: Sections) -> Section:
        return dict(self._host.send(query, sections)).get(self._site.name, Section())

    def _check_request_order(self, query: Query) -> None:
        """Reject `query` if it precedes a prerequisite, or would change finalized inputs."""
        for required in query.requires:
            require_valid(
                required.name in self._executed_names, f"it was sent before {required.name!r}"
            )
        if query.replay_on_reconnect and SET_SPEC not in query.requires:
            # The encoded rows must remain those of the schema that the network is built on.
            final_query = SET_SPEC if query.name == SET_SPEC.name else SET_ENCODER
            require_valid(
                final_query.name not in self._executed_names,
                f"it was sent after {final_query.name!r}",
            )

    def _check_remaining_rows(self, query: Query) -> None:
        """Recheck the row count, because the coordinator's classes and split can exclude rows."""
        site = self._site
        if query.name == SET_LABELS.name:
            self._policy.check_row_count(site.dataset.frame[site.dataset.label].count())
        elif query.name == SET_SPLITS.name:
            self._policy.check_row_count(sum(len(site.get_row_indices(split)) for split in Split))
            if 0 < len(site.get_row_indices(Split.TRAIN)) < MIN_ROWS_TO_DISCLOSE:
                raise PolicyError(
                    f"The run's split leaves the site fewer than {MIN_ROWS_TO_DISCLOSE} training "
                    "rows, which its statistics would disclose."
                )


def _unlabel_unknown_classes(dataset: SiteDataset, labels: LabelSchema) -> SiteDataset:
    """Set to null the labels that the model has no output for, which a late site may have."""
    classes, names = labels.encode(dataset.frame[dataset.label])
    if not (unknown_names := names[len(labels.classes) :]):
        return dataset
    row_indices = np.flatnonzero(classes >= len(labels.classes))
    label_column = dataset.frame[dataset.label].clone().scatter(row_indices, None)
    logger.warning(f"The run began without the classes {unknown_names}, so their rows are skipped.")
    return replace(dataset, frame=dataset.frame.with_columns(label_column))
