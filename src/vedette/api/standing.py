"""`vedette.serve_cycles` and `join_cycles`: the long-running ends of a standing federation."""

import os
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

from vedette.api.model import StrPath
from vedette.api.network import (
    assume_default_model,
    coordinate_run,
    create_site_policy,
    create_wait_limits,
    load_coordinator_settings,
    participate_in_run,
)
from vedette.api.run import CHECKPOINT_DIRECTORY
from vedette.config.settings import Settings
from vedette.errors import ErrorCode, InputError
from vedette.federation.checkpoint import Checkpoint
from vedette.federation.network.dispatcher import ConnectionManager
from vedette.federation.network.enrollment import Enrollment, Invite
from vedette.federation.network.policy import SitePolicy
from vedette.federation.network.protocol import Address
from vedette.federation.network.renewal import RenewableCredentials
from vedette.federation.network.transport import WaitLimits
from vedette.federation.protections.registry import create_protections
from vedette.federation.protections.sampling.roster import Roster
from vedette.federation.standing.coordinator import CoordinatorOptions, StandingCoordinator
from vedette.federation.standing.prometheus import StatusCollector
from vedette.federation.standing.schedule import Schedule
from vedette.federation.standing.site import SiteCycle, SiteOptions, StandingSite
from vedette.federation.standing.status import format_time
from vedette.federation.standing.store import CycleStore
from vedette.io.files import make_read_error
from vedette.io.metrics_server import serve_metrics
from vedette.progress import logger
from vedette.scoring.domain import find_model_domain
from vedette.storage.lineage import Lineage
from vedette.storage.model_file import ModelFile
from vedette.traffic.cycle_models import localize_received_model, update_domain_ages
from vedette.traffic.logs.reader import is_flow_source
from vedette.traffic.prevalence.site_domains import list_previous_models
from vedette.traffic.rolling_window import link_recent_files, select_recent_logs
from vedette.traffic.triage.verdicts import parse_duration
from vedette.training.site_source import LocalSiteSource

_DEFAULT_LOG_WINDOW_SECONDS = 7 * 86400
_INPUTS_DIRECTORY = "inputs"
"""In a cycle's directory, while the cycle runs."""


def serve_cycles(
    state: StrPath,
    output: StrPath,
    schedule: str,
    *,
    metrics: int | str | None = None,
    listen: str | None = None,
    quorum: int | None = None,
    deadline: float = 60,
    wait: float = 120,
    test: StrPath | None = None,
    config: StrPath | None = None,
    **options: Any,
) -> NoReturn:
    """Repeat `serve` on `schedule` until the process ends. A later call continues in `output`.

    `schedule` is hourly, daily, weekly, monthly or a cron expression in UTC.
    """
    state_directory = Path(state).expanduser()
    settings = load_coordinator_settings(config, test, options)

    @cache
    def get_limits(enrolled_count: int) -> WaitLimits:
        # With too few sites, the service waits for more to be enrolled.
        min_count = max(
            quorum or 0, create_protections(assume_default_model(settings)).min_site_count
        )
        return create_wait_limits(max(enrolled_count, min_count), settings, quorum, deadline, wait)

    get_limits(len(Enrollment.from_directory(state_directory).sites))
    coordinator_options = CoordinatorOptions(
        state_directory=state_directory,
        listen_address=Address.parse(listen) if listen else None,
        schedule=Schedule.parse(schedule),
        retries_early=not settings.privacy_epsilon,
        get_limits=get_limits,
        run_cycle=partial(_coordinate_cycle, settings),
    )
    store = CycleStore(Path(output).expanduser())
    with store.lock_for_service(None), _serve_status_metrics(store, metrics):
        StandingCoordinator(store, coordinator_options).serve_cycles()


def join_cycles(
    invite: StrPath,
    data: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    window: str | None = None,
    metrics: int | str | None = None,
    key: StrPath | None = None,
    address: str | None = None,
    keep_sent: bool = False,
    **policy: Any,
) -> NoReturn:
    """Take part in every cycle of a standing federation, until the process ends.

    Each cycle reads the latest `window` of logs, such as "14d", or the other files that were
    modified within it. The default is 7 days of flow logs, and all of any other data.
    """
    invite_path = Path(invite).expanduser()
    site_name = Invite.load(invite_path).site_name
    store = CycleStore(Path(output or f"vedette-{site_name}").expanduser().absolute())
    key_path = Path(key).expanduser() if key else None
    credentials = RenewableCredentials(invite_path, key_path, store.directory)
    cycles = _SiteCycles(
        store=store,
        site_name=site_name,
        sources=_resolve_sources(data),
        window_seconds=None if window is None else parse_duration(window, "--window"),
        policy=create_site_policy(policy),
        keep_sent=keep_sent,
    )
    if cycles.policy.previous_run:
        list_previous_models(cycles.policy.previous_run)
    site_options = SiteOptions(
        site_name=site_name,
        coordinator_address=Address.parse(address or credentials.invite.address),
        credentials=credentials,
        run_cycle=cycles.run_cycle,
        localize_model=cycles.localize_model,
    )
    with store.lock_for_service(site_name), _serve_status_metrics(store, metrics):
        StandingSite(store, site_options).join_cycles()


@dataclass(frozen=True)
class _SiteCycles:
    """Turns each cycle into an ordinary `join`, in the cycle's directory."""

    store: CycleStore
    site_name: str
    sources: list[Path]
    window_seconds: float | None
    policy: SitePolicy
    keep_sent: bool

    def run_cycle(self, cycle: SiteCycle) -> None:
        directory = self.store.get_cycle_directory(cycle.record.id)
        inputs_directory = directory / _INPUTS_DIRECTORY
        has_logs = any(map(is_flow_source, self.sources))
        try:
            sources, start_time = self._select_sources(
                has_logs, cycle.record.started_at, inputs_directory
            )
            policy = self.policy
            if has_logs and (previous_run := self._prepare_previous_run(inputs_directory)):
                policy = policy.model_copy(update={"previous_run": str(previous_run)})
            source = LocalSiteSource(self.site_name, sources, policy, cycle.credentials, start_time)
            joined = participate_in_run(
                source, directory, cycle.connect, self.keep_sent, cycle.process_id
            )
            if joined.gain:
                logger.warning(joined.gain.describe())
        finally:
            shutil.rmtree(inputs_directory, ignore_errors=True)

    def localize_model(self, shared: ModelFile) -> tuple[ModelFile, ModelFile]:
        if find_model_domain(shared).name != "traffic":
            return shared, shared
        return localize_received_model(shared, self.policy.home_net)

    def _select_sources(
        self, has_logs: bool, end_time: float, directory: Path
    ) -> tuple[list[Path], float | None]:
        """Return the sources, and for logs, the time of the first record to read."""
        if not (has_logs or self.window_seconds):
            return self.sources, None
        window_seconds = self.window_seconds or _DEFAULT_LOG_WINDOW_SECONDS
        start_time = max(end_time - window_seconds, 0)
        if not (sources := link_recent_files(self.sources, start_time, directory)):
            raise InputError(
                f"{', '.join(map(str, self.sources))}: no log or table has been modified since "
                f"{format_time(start_time)}. Check that the sensor is running, or increase "
                "--window.",
                ErrorCode.EMPTY_INPUT,
            )
        return (
            select_recent_logs(sources, window_seconds, end_time) if has_logs else (sources, None)
        )

    def _prepare_previous_run(self, directory: Path) -> Path | None:
        """Return the model in use, with the latest ages. None before the site's first cycle."""
        latest = self.store.load_history().find_latest_cycle("finished")
        cycle_ids = (None, latest.id) if latest else ()
        paths = (self.store.get_model_path(cycle_id, self.site_name) for cycle_id in cycle_ids)
        if not (model_files := [ModelFile.load(path) for path in paths if path.exists()]):
            return None
        path = directory / "previous.vedette"
        update_domain_ages(model_files[0], model_files[-1]).save(path)
        return path


def _coordinate_cycle(
    settings: Settings,
    connections: ConnectionManager,
    limits: WaitLimits,
    directory: Path,
    roster: Roster,
    lineage: Lineage,
) -> list[str]:
    checkpoint = Checkpoint(directory / CHECKPOINT_DIRECTORY, settings)
    saved = checkpoint.load()
    run = coordinate_run(connections, limits, checkpoint, saved, directory, roster, lineage)
    return sorted(run.metrics["sent"]["sites"])


def _resolve_sources(data: StrPath | Sequence[StrPath]) -> list[Path]:
    """Reject a mistyped path now. An empty directory is valid, since logs may arrive later."""
    items: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        raise InputError(
            "data must be the paths of files or directories, which each cycle reads again.",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    paths = [Path(item).expanduser().absolute() for item in items]
    for path in paths:
        try:
            path.stat()
        except OSError as error:
            raise make_read_error(path, error) from error
    return paths


def _serve_status_metrics(
    store: CycleStore, address: int | str | None
) -> AbstractContextManager[None]:
    return nullcontext() if address is None else serve_metrics(StatusCollector(store), str(address))
