"""`SiteDomains`: a site's inventory with the ages from its previous run, and what it endorses."""

from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np
import polars as pl

from vedette.durations import DAY, HOUR
from vedette.errors import ErrorCode, InputError
from vedette.progress import logger
from vedette.section import Array
from vedette.storage.container import read_manifest
from vedette.storage.model_file import ModelFile
from vedette.traffic.prevalence.behaviors import summarize_behaviors
from vedette.traffic.prevalence.inventory import MAX_DOMAIN_COUNT, DomainInventory
from vedette.traffic.prevalence.sketch import MAX_CAPACITY
from vedette.traffic.prevalence.table import (
    HASH_KEY_BYTES,
    PREVALENCE_SECTION,
    Prevalence,
    PrevalenceTable,
    format_channel_key,
    hash_domains,
)
from vedette.traffic.ranking.adoption import ADOPTION_SECTION
from vedette.traffic.ranking.findings import LabeledFinding

ESTABLISHED_SECONDS = 7 * DAY
"""After this much use without an incident, a finding no longer prevents an endorsement."""

_EXPIRY_SECONDS = 30 * DAY
"""A domain that has been unused for longer is new when it returns."""
_MIN_HISTORY_SECONDS = DAY
"""In the first logs, every domain is seen for the first time."""
_MIN_ASSESSED_FLOW_COUNT = 48
"""The beacon detector's history. With fewer flows, it may not have recognized a timer yet."""
_MAX_PERIOD_SECONDS = 6 * HOUR
_TIME_COLUMNS = ("first_seen", "last_seen")
_MAX_BEHAVIOR_COUNT = MAX_CAPACITY // 2


class SiteDomains:
    def __init__(
        self,
        site_name: str,
        inventory: DomainInventory,
        previous: PrevalenceTable | None = None,
        findings: Sequence[LabeledFinding] = (),
    ) -> None:
        """`inventory` must have at least one domain. `findings` are its incidents, with labels."""
        self._site_name = site_name
        polls = (item for item, _ in findings if item.domain in inventory.polled_names)
        self._channel_keys = sorted(
            {format_channel_key(item.source, item.domain) for item in polls}
        )
        domains = inventory.domains.with_columns(
            is_benign=~pl.col("has_finding") & ~_find_possible_timers(inventory), is_widespread=True
        )
        behaviors = summarize_behaviors(findings, domains["domain"], inventory.polled_names)
        behaviors = behaviors.head(_MAX_BEHAVIOR_COUNT)
        index = MAX_CAPACITY - len(behaviors)
        current = pl.concat([domains[:index], behaviors, domains[index:]], how="diagonal_relaxed")
        current = current.head(MAX_DOMAIN_COUNT)
        self.names: list[str] = current["domain"].to_list()
        """Domains and the keys of behaviors. The first `MAX_CAPACITY` are contributed."""
        # Derived and not random, so that equal inputs give equal model files.
        content = inventory.domains.write_csv().encode()
        own_key = blake2b(content, digest_size=HASH_KEY_BYTES).digest()
        self._hash_key = previous.hash_key if previous else own_key
        current = current.with_columns(hash=hash_domains(self.names, self._hash_key))
        first_time = float(current["first_seen"].to_numpy().min())
        self._start_time = min(first_time, previous.start_time) if previous else first_time

        frames = [current.select("hash", *_TIME_COLUMNS)]
        if previous:
            columns = previous.domain_hashes, previous.first_seen, previous.last_seen
            earlier = pl.DataFrame(dict(zip(("hash", *_TIME_COLUMNS), columns, strict=True)))
            earlier = earlier.filter(pl.col("last_seen") >= first_time - _EXPIRY_SECONDS)
            frames.append(earlier.sort("last_seen", "hash", descending=True))
        # The first rows are those of `names`.
        times = pl.concat(frames).group_by("hash", maintain_order=True)
        self._times = times.agg(pl.min("first_seen"), pl.max("last_seen")).head(MAX_DOMAIN_COUNT)
        first_seen = self._times["first_seen"].head(len(self.names)).to_numpy()

        is_established = current["last_seen"].to_numpy() - first_seen >= ESTABLISHED_SECONDS
        is_trusted = pl.col("is_benign") | (pl.col("is_widespread") & pl.Series(is_established))
        is_endorsed = current.select(~pl.col("has_incident") & is_trusted)
        self.is_endorsed: Array = is_endorsed.to_series().to_numpy()
        self._is_new = ~is_established & (first_seen >= self._start_time + _MIN_HISTORY_SECONDS)

    def create_table(self, is_shared: Array, is_endorsed: Array) -> PrevalenceTable:
        """The arguments are the federation's result for each of `names`."""
        levels = np.zeros(len(self._times), np.uint8)
        levels[: len(self.names)] = np.select(
            [~is_shared, is_endorsed, self._is_new],
            [Prevalence.UNKNOWN, Prevalence.ENDORSED, Prevalence.OUTBREAK],
            Prevalence.SHARED,
        )
        return PrevalenceTable(
            site_name=self._site_name,
            hash_key=self._hash_key,
            start_time=self._start_time,
            domain_hashes=self._times["hash"].to_numpy(),
            first_seen=self._times["first_seen"].to_numpy(),
            last_seen=self._times["last_seen"].to_numpy(),
            levels=levels,
            channel_hashes=hash_domains(self._channel_keys, self._hash_key),
        )


def list_previous_models(previous_run: str) -> list[Path]:
    """Return the sites' models in a run's directory, or `previous_run` itself if it is a file."""
    path = Path(previous_run)
    if not (paths := [path] if path.is_file() else sorted(path.glob("sites/*.vedette"))):
        raise InputError(
            f"--previous-run {path}: contains no site's model. Specify the output directory of an "
            "earlier `train` or `join`, or a model in its `sites` directory.",
            ErrorCode.FILE_NOT_FOUND,
        )
    return paths


def load_previous_model(previous_run: str, site_name: str) -> ModelFile | None:
    for path in list_previous_models(previous_run):
        if not (sections := read_manifest(path).get("sections")):
            ModelFile.load(path)  # It raises the error that names the fault.
        for name in (PREVALENCE_SECTION, ADOPTION_SECTION):
            if sections and sections.get(name, {}).get("site_name") == site_name:
                return ModelFile.load(path)
    logger.warning(
        f"--previous-run {previous_run}: has no ranking of site {site_name!r}, so the ages of its "
        "domains start with these logs."
    )
    return None


def _find_possible_timers(inventory: DomainInventory) -> pl.Expr:
    """Return a mask of the domains whose few flows could be the start of a running beacon."""
    flow_count = pl.col("flow_count")
    mean_interval = (pl.col("last_seen") - pl.col("first_seen")) / (flow_count - 1)
    max_period = pl.when(flow_count > 1).then(2 * mean_interval).otherwise(_MAX_PERIOD_SECONDS)
    is_running = inventory.end_time - pl.col("last_seen") <= max_period
    return is_running & (flow_count < _MIN_ASSESSED_FLOW_COUNT)
