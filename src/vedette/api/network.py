"""`vedette.serve`, `join` and `rehearse`: the coordinator and the sites of a networked run."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from vedette.api.model import DataSources, Model, StrPath, to_source_list
from vedette.api.run import (
    CHECKPOINT_DIRECTORY,
    MODEL_FILENAME,
    REPORT_FILENAME,
    SITES_DIRECTORY,
    Run,
    prepare_output_directory,
)
from vedette.api.simulation import check_device, train_federation
from vedette.config.groups import format_flag
from vedette.config.options import validate_options
from vedette.config.settings import PATH_OPTIONS, Settings, load_settings
from vedette.errors import ErrorCode, InputError, VedetteError
from vedette.federation.checkpoint import Checkpoint
from vedette.federation.coordinator import Federation
from vedette.federation.disclosure import list_disclosures
from vedette.federation.network.client import DryRunTransport, SiteClient, connect_with_retry
from vedette.federation.network.dispatcher import REDACTED_ABORT_REASON, ConnectionManager
from vedette.federation.network.enrollment import Enrollment, Invite, SiteRegistry
from vedette.federation.network.link import Channel, open_server_link
from vedette.federation.network.policy import SitePolicy
from vedette.federation.network.privacy_ledger import import_account
from vedette.federation.network.protocol import Address, RunConfig, check_network_settings
from vedette.federation.network.sent_log import SentLogEntry, open_sent_log, read_sent_log
from vedette.federation.network.transport import (
    CHECKPOINT_SECTION,
    NetworkTransport,
    SiteDropoutError,
    WaitLimits,
)
from vedette.federation.protections.registry import create_protections
from vedette.federation.protections.sampling.exact_runs import register_exact_run
from vedette.federation.protections.sampling.roster import Roster
from vedette.federation.queries.registry import index_queries
from vedette.federation.transport import MeteredTransport
from vedette.io.files import write_atomically
from vedette.io.tables.table import DataSource, open_table
from vedette.progress import format_names, logger
from vedette.report.site import render_site_report
from vedette.scoring.domain import find_source_domain
from vedette.scoring.gain import SiteGain
from vedette.section import Sections
from vedette.storage.lineage import Lineage
from vedette.storage.model_file import ModelFile
from vedette.training.domain import DomainTraining, get_domain_training
from vedette.training.inputs import resolve_path_options
from vedette.training.pipeline import train_model
from vedette.training.preparation import (
    Preparation,
    get_saved_domain_name,
    prepare_federation,
    restore_preparation,
    restore_result,
    serialize_preparation,
    serialize_result,
)
from vedette.training.site_source import LocalSiteSource

_MAX_PREPARATION_ATTEMPTS = 5
_PLACEHOLDER_LABEL = "stand-in label"


@dataclass(frozen=True)
class Joined:
    """The model files that `join` wrote."""

    global_model_path: Path
    personalized_model_path: Path
    gain: SiteGain | None = None
    """None if the data is unlabeled, or the site has no held-out rows."""

    @classmethod
    def from_directory(cls, output_directory: Path, site_name: str) -> Joined:
        site_path = output_directory / SITES_DIRECTORY / f"{site_name}.vedette"
        return cls(output_directory / MODEL_FILENAME, site_path)

    @property
    def report_path(self) -> Path:
        """The site's report, with its gain and what left it."""
        return self.global_model_path.with_name(REPORT_FILENAME)

    @property
    def model(self) -> Model:
        """The global model."""
        return Model(ModelFile.load(self.global_model_path))

    @property
    def own_copy(self) -> Model:
        """The site's personalized model."""
        return Model(ModelFile.load(self.personalized_model_path))


def serve(
    state: StrPath,
    output: StrPath,
    *,
    listen: str | None = None,
    quorum: int | None = None,
    deadline: float = 60,
    wait: float = 120,
    test: StrPath | None = None,
    config: StrPath | None = None,
    resume: bool = False,
    **options: Any,
) -> Run:
    """Train one model across the sites enrolled in `state`, each of which calls `join`.

    `options` are those of `vedette train`. Personalized models stay at the sites, so the
    returned run has none.
    """
    output_directory = prepare_output_directory(output, resume)
    state_directory = Path(state).expanduser()
    settings = load_coordinator_settings(config, test, options)
    enrollment = Enrollment.from_directory(state_directory)
    site_count = len(enrollment.sites)
    limits = create_wait_limits(site_count, settings, quorum, deadline, wait)
    checkpoint = Checkpoint(output_directory / CHECKPOINT_DIRECTORY, settings)
    saved = checkpoint.load()
    if saved and CHECKPOINT_SECTION not in saved:
        raise InputError(
            f"{output_directory}: contains a simulated run. Set a different --output.",
            ErrorCode.CHECKPOINT_MISMATCH,
        )
    public_address = Address.parse(enrollment.address)
    bind_address = Address.parse(listen) if listen else public_address.get_bind_address()
    authority = enrollment.load_authority(state_directory)
    credentials = authority.issue_coordinator_credentials(public_address)
    with open_server_link(bind_address, credentials) as link:
        logger.warning(f"Listening on {bind_address} for {site_count} sites.")
        connections = ConnectionManager(link, SiteRegistry(state_directory))
        roster = Roster(register_exact_run=partial(register_exact_run, state_directory))
        return coordinate_run(connections, limits, checkpoint, saved, output_directory, roster)


def assume_default_model(settings: Settings) -> Settings:
    """Assume the default for traffic, which needs no PyTorch, until the sites report their data."""
    return get_domain_training("traffic").resolve_model(settings)


def create_wait_limits(
    site_count: int, settings: Settings, quorum: int | None, deadline: float, wait: float
) -> WaitLimits:
    """Validate the coordinator's options for `site_count` enrolled sites."""
    assumed = assume_default_model(settings)
    limits = WaitLimits.from_options(site_count, assumed, quorum, deadline, wait)
    create_protections(assumed).check_support(index_queries(assumed).values(), site_count)
    return limits


def coordinate_run(
    connections: ConnectionManager,
    limits: WaitLimits,
    checkpoint: Checkpoint,
    saved: Sections | None,
    output_directory: Path,
    roster: Roster,
    lineage: Lineage | None = None,
) -> Run:
    """Train, write the run and distribute its model. Only a scheduled cycle has a `lineage`."""
    settings = checkpoint.settings
    transport = NetworkTransport(connections, limits)
    try:
        run = _train_or_resume(transport, settings, checkpoint, saved, roster)
    except OSError, MemoryError:  # The run can resume, so the sites wait and are sent no path.
        connections.close()
        raise
    except Exception as error:
        connections.close(str(error) if isinstance(error, VedetteError) else REDACTED_ABORT_REASON)
        raise
    if lineage:
        run = replace(run, model=Model(lineage.store_in(run.model.model_file)))
        run.metrics["model_bytes"] = len(run.model.model_file.to_bytes())
    try:
        if settings.test:
            run.metrics["test"] = run.model.evaluate(settings.test)
    finally:  # Invalid test data must not lose the model.
        run.write_outputs(output_directory)
        unreached_sites = transport.finish_run(run.model.model_file)
        if unreached_sites and not lineage:  # A standing site gets the model when it reconnects.
            logger.warning(
                f"No acknowledgment of the model from {format_names(unreached_sites)} this time. "
                "If such a site lacks it, repeat its `join`, and this command with --resume."
            )
        connections.close()
    return run


def join(
    invite: StrPath,
    data: DataSources,
    output: StrPath | None = None,
    *,
    key: StrPath | None = None,
    address: str | None = None,
    wait: float = 3600,
    keep_sent: bool = False,
    **policy: Any,
) -> Joined:
    """Take part, as one site with all of `data`, in the run of the coordinator in `invite`.

    `policy` holds the other options of `vedette join`, with underscores.
    """
    invite_path = Path(invite).expanduser()
    site_invite = Invite.load(invite_path)
    site_name = site_invite.site_name
    credentials = site_invite.load_credentials(invite_path, Path(key).expanduser() if key else None)
    coordinator_address = Address.parse(address or site_invite.address)
    output_directory = Path(output or f"vedette-{site_name}").expanduser()
    joined = Joined.from_directory(output_directory, site_name)
    site_policy = create_site_policy(policy)
    if output_directory.is_file() or joined.global_model_path.exists():
        import_account(site_policy, output_directory)
        raise InputError(
            f"{output_directory}: is a file or contains a finished run. Set a different --output. "
            "That does not reset the privacy budget.",
            ErrorCode.OUTPUT_EXISTS,
        )
    source = LocalSiteSource(site_name, to_source_list(data), site_policy, credentials)
    return participate_in_run(
        source,
        output_directory,
        lambda: connect_with_retry(coordinator_address, credentials, wait),
        keep_sent,
    )


def participate_in_run(
    source: LocalSiteSource,
    output_directory: Path,
    connect: Callable[[], Channel],
    keep_sent: bool,
    process_id: str | None = None,
) -> Joined:
    """Answer the requests of one run or scheduled cycle, and write the site's outputs."""
    joined = Joined.from_directory(output_directory, source.name)

    def save_models(global_model_file: ModelFile, personalized_model_file: ModelFile) -> None:
        if lineage := Lineage.from_model_file(global_model_file):
            personalized_model_file = lineage.store_in(personalized_model_file)
        personalized_model_file.save(joined.personalized_model_path)
        global_model_file.save(joined.global_model_path)  # Last, because it marks a finished run.

    with open_sent_log(output_directory, keep_sent) as sent_log:
        client = SiteClient(source, output_directory, sent_log, save_models)
        client.join_run(connect, process_id)
    assert source.site  # The run has finished.
    settings, gain = source.site.settings, source.site.gain
    queries = index_queries(settings, source.training.queries, create_protections(settings).queries)
    entries = read_sent_log(output_directory)
    disclosures = list_disclosures(entries, queries, settings)
    report = render_site_report(source.name, joined.own_copy.model_file, gain, disclosures, entries)
    write_atomically(joined.report_path, report)
    return replace(joined, gain=gain)


def rehearse(
    invite: StrPath, data: DataSources, *, config: StrPath | None = None, **policy: Any
) -> list[SentLogEntry]:
    """Return the sent log entries of a one-round dry run of `join`. Nothing is sent.

    `config` is a file with the coordinator's settings, if they are known.
    """
    site_name = Invite.load(Path(invite).expanduser()).site_name
    data_sources = to_source_list(data)
    site_policy = create_site_policy(policy)
    settings = load_settings(Path(config).expanduser() if config else None, rounds=1)
    if site_policy.secure_aggregation or settings.secure_aggregation:
        logger.warning("Messages are shown unmasked, because masking requires the other sites.")
    site_policy = site_policy.model_copy(update={"secure_aggregation": False})
    source = LocalSiteSource(site_name, data_sources, site_policy)
    training = source.training
    if not (site_policy.label or settings.label) and training.needs_label_option(data_sources[0]):
        logger.warning("Without --label, two placeholder classes replace the real ones.")
        site_policy = site_policy.model_copy(update={"label": _PLACEHOLDER_LABEL})
        source = LocalSiteSource(site_name, _add_placeholder_labels(data_sources), site_policy)
    settings = _adapt_to_policy(training.resolve_settings(settings), site_policy)
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory)
        # A dry run must not charge the user's privacy ledger.
        ledger_path = str(output_directory / "ledger")
        source.policy = source.policy.model_copy(update={"privacy_ledger": ledger_path})
        with open_sent_log(output_directory, keep_copies=False) as sent_log:
            client = SiteClient(source, output_directory, sent_log, lambda *_: None)
            run_config = RunConfig(settings, training.domain.name)
            transport = DryRunTransport(site_name, client, run_config, training.needs_two_classes)
            federation = Federation(transport, settings, training.queries)
            train_model(federation, training, prepare_federation(federation, training), None)
        return read_sent_log(output_directory)


def load_coordinator_settings(
    config: StrPath | None, test: StrPath | None, options: dict[str, Any]
) -> Settings:
    config_path = None if config is None else Path(config).expanduser().absolute()
    overrides = resolve_path_options(options | {"data": (), "test": test})
    settings = load_settings(config_path, **overrides)
    if names := settings.list_changed(("labels", "previous_run", "verdicts")):
        flag = format_flag(names[0])
        raise InputError(
            f"{flag} applies to one site's hosts. Pass it to `vedette join` at that site.",
            ErrorCode.CONFLICTING_OPTIONS,
        )
    if settings.polygons:
        raise InputError(
            "--polygons applies to one site's scenes. Pass it to `vedette join` at that site, and "
            "pass --group-column block to `vedette serve`.",
            ErrorCode.CONFLICTING_OPTIONS,
        )
    check_network_settings(assume_default_model(settings))
    if settings.test:  # Report a wrong path now, rather than after training.
        domain_name = find_source_domain([settings.test]).name
        get_domain_training(domain_name).check_source(settings.test, settings)
    return settings


def _train_or_resume(
    transport: NetworkTransport,
    settings: Settings,
    checkpoint: Checkpoint,
    saved: Sections | None,
    roster: Roster,
) -> Run:
    if saved:
        training = get_domain_training(get_saved_domain_name(saved))
        settings = training.resolve_settings(settings)
        preparation = restore_preparation(saved)
        transport.resume_run(RunConfig(settings, training.domain.name), saved)
        if "result" in saved:  # Only distributing the model is left, which needs no quorum.
            logger.warning("The run has finished. Sending its model to the sites that lack it.")
            model_file, metrics = restore_result(saved)
            return Run(Model(model_file), {}, metrics, settings)
        transport.wait_for_reconnection()
        metered_transport = MeteredTransport(transport)
        federation = Federation(metered_transport, settings, training.queries, roster=roster)
    else:
        federation, metered_transport, training, preparation = _prepare_with_retry(
            transport, settings, roster
        )
        checkpoint.settings = settings.with_defaults(model=federation.settings.model)
    checkpoint.static_sections = serialize_preparation(preparation, training.domain.name)
    run = train_federation(federation, metered_transport, training, preparation, checkpoint)
    checkpoint.save(transport.to_sections() | serialize_result(run.model.model_file, run.metrics))
    return run


def _prepare_with_retry(
    transport: NetworkTransport, settings: Settings, roster: Roster
) -> tuple[Federation, MeteredTransport, DomainTraining, Preparation]:
    """Prepare the federation, and restart whenever a site drops out."""
    for _ in range(_MAX_PREPARATION_ATTEMPTS):
        training = get_domain_training(transport.wait_for_sites())
        training.check_networked_run(settings)
        metered_transport = MeteredTransport(transport)
        federation = Federation(
            metered_transport, training.resolve_settings(settings), training.queries, roster=roster
        )
        try:
            transport.begin_run(RunConfig(federation.settings, training.domain.name))
            preparation = prepare_federation(federation, training)
        except SiteDropoutError as error:
            logger.warning(f"Restarting the preparation without {error}.")
        else:
            transport.is_preparing = False
            return federation, metered_transport, training, preparation
    raise VedetteError(
        f"Sites dropped out {_MAX_PREPARATION_ATTEMPTS} times before the first round. See the "
        "sites' output.",
        ErrorCode.CONNECTION_FAILED,
    )


def create_site_policy(options: dict[str, Any]) -> SitePolicy:
    provided = {name: value for name, value in options.items() if value is not None}
    if "backbone" in provided:
        provided["backbone_path"] = provided.pop("backbone")
    for name in provided.keys() & ({*PATH_OPTIONS, "privacy_ledger", "peers"} - {"verdicts"}):
        provided[name] = str(Path(provided[name]).expanduser())
    policy = validate_options(SitePolicy, provided)
    check_device(policy.device)
    return policy


def _adapt_to_policy(settings: Settings, policy: SitePolicy) -> Settings:
    """Return dry run settings with the site's backbone and the privacy that it requires."""
    settings = settings.with_overrides(backbone_path=policy.backbone_path, secure_aggregation=False)
    if settings.model == "logistic":  # One site cannot mask its sums, and none of them leaves it.
        unmasked = settings.options.get("logistic", {}) | {"secure_sum": False}
        settings = settings.with_overrides(options=settings.options | {"logistic": unmasked})
    if not policy.privacy_epsilon or settings.privacy_epsilon:
        return settings
    delta = min(policy.privacy_delta, settings.privacy_delta)
    return settings.with_overrides(privacy_epsilon=policy.privacy_epsilon, privacy_delta=delta)


def _add_placeholder_labels(sources: Sequence[DataSource]) -> list[DataSource]:
    is_even_row = pl.int_range(pl.len()) % 2 == 0
    labels = pl.when(is_even_row).then(pl.lit("normal")).otherwise(pl.lit("attack"))
    return [
        open_table(source).read_frame().with_columns(labels.alias(_PLACEHOLDER_LABEL))
        for source in sources
    ]
