"""`Settings`: the validated options of a run, and their TOML form."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import tomli_w
from pydantic import ConfigDict, Field, model_validator

from vedette.config import groups
from vedette.config.groups import MAX_EPOCHS as MAX_EPOCHS
from vedette.config.groups import OPTION_GROUPS, iter_options
from vedette.config.groups import NameList as NameList
from vedette.config.options import BaseOptions, validate_options
from vedette.errors import ErrorCode, InputError
from vedette.io.documents import parse_toml, read_document_bytes
from vedette.registry import MODELS, STRATEGIES
from vedette.storage.migrations import CONFIG_FORMAT_VERSION, migrate_config

if TYPE_CHECKING:
    from vedette.federation.algorithms.strategy import Strategy
    from vedette.federation.model_family import ModelFamily

MAX_CONFIG_BYTES = 4 << 20

PATH_OPTIONS = tuple(option.name for option in iter_options(*OPTION_GROUPS) if option.is_path)
TABLE_OPTIONS = tuple(
    option.name for option in iter_options(*OPTION_GROUPS) if option.is_table_only
)
TRAFFIC_OPTIONS = tuple(option.name for option in iter_options(groups.TrafficOptions))
# `polygons` selects the imagery domain, so no other domain has to reject it.
IMAGERY_OPTIONS = tuple(
    option.name for option in iter_options(groups.ImageryOptions) if option.name != "polygons"
)

_UNUSED_WITH_PRIVACY = frozenset(
    {
        "fraction",
        "sampling",
        "max_sites",
        "batch_size",
        "learning_rate",
        "weight_decay",
        "clip",
        "cap",
    }
)
"""With `privacy_epsilon`, every site sends one full-batch gradient per round, and no loss."""


class Settings(
    BaseOptions,
    # pydantic collects fields from the last base to the first.
    groups.ProtectionOptions,
    groups.TrainingOptions,
    groups.SplitOptions,
    groups.SimulationOptions,
    groups.ImageryOptions,
    groups.TrafficOptions,
    groups.DataOptions,
):
    """The options of `vedette train`, as flat attributes. `config.groups` declares them."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    options: dict[str, dict[str, Any]] = Field(
        default_factory=dict, description="The options of each model and strategy, under its name."
    )

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        """Validate each option group, then the rules that span several groups."""
        for group in OPTION_GROUPS:
            group.check_consistency(self)
        if unknown_names := self.options.keys() - MODELS.keys() - STRATEGIES.keys():
            raise InputError(
                f"[options.{min(unknown_names)}] names no model or strategy.",
                ErrorCode.INVALID_OPTION,
            )
        if self.options.get("auto"):
            raise InputError(
                "[options.auto] has no effect. Set a member's options under its own name: "
                f"{', '.join(MODELS['auto'].member_names)}.",
                ErrorCode.INVALID_OPTION,
            )
        if self.smote and MODELS[self.model].uses_windows:
            raise InputError(
                f"--smote generates single rows, and --model {self.model} reads windows of rows. "
                "Remove --smote: classes are weighted without it.",
                ErrorCode.CONFLICTING_OPTIONS,
            )
        return self

    def create_model(self) -> ModelFamily:
        """Build the model family that `model` names, with its options."""
        owner = self._list_model_owners()[0]
        return validate_options(MODELS[self.model], self._get_options(owner), owner)

    def get_tuned_defaults(self) -> dict[str, dict[str, Any]]:
        """Return, by owner, the option defaults that are specific to this model and strategy."""
        return MODELS[self.model].tuned_defaults.get(self.strategy, {})

    def _get_options(self, owner: str) -> dict[str, Any]:
        return self.get_tuned_defaults().get(owner, {}) | self.options.get(owner, {})

    def _list_model_owners(self) -> tuple[str, ...]:
        """Return the names under which the model's options are."""
        return MODELS[self.model].member_names or (self.model,)

    def create_strategy(self) -> Strategy:
        """Build the strategy that `strategy` names, with its options and `rounds`."""
        options = self._get_options(self.strategy)
        rounds = {"rounds": self.rounds} if self.rounds else {}
        strategy = validate_options(STRATEGIES[self.strategy], options | rounds, self.strategy)
        unused_names = get_unused_options(self.strategy, self.privacy_epsilon)
        unused_names &= frozenset(self.options.get(self.strategy, ()))  # Not the tuned defaults.
        if ignored_names := unused_names & strategy.model_dump(exclude_defaults=True).keys():
            name = min(ignored_names)
            raise InputError(
                f"{self.strategy}.{name} = {options[name]!r}: has no effect with "
                "--privacy-epsilon, where every site sends one full-batch gradient per round. "
                "Remove the option.",
                ErrorCode.CONFLICTING_OPTIONS,
            )
        return strategy

    def find_model_conflict(self, model_name: str) -> str | None:
        """Return the reason why a model other than a network cannot train, if there is one."""
        if self.privacy_epsilon:
            return "it does not support --privacy-epsilon"
        settings = self.model_copy(update={"model": model_name})
        model = settings.create_model()
        # Apply the settings one at a time, to name the one that the model rejects.
        for flag, update in (
            (f"--strategy {self.strategy}", {"aggregate": "bounded"}),
            (f"--aggregate {self.aggregate}", {}),
        ):
            try:
                model.get_algorithm_type(settings.model_copy(update=update))
            except InputError:
                return f"it does not support {flag}"
        return None

    def requires_pooled_data(self) -> bool:
        """Return True if the model can train only with every row in one process."""
        return self.create_model().get_algorithm_type(self).requires_pooled_data

    def get_row_limit(self) -> int:
        """Return the rows to hold in memory, or 0 for all.

        A sample's rate depends on the row count, so one row could change which others are in it.
        The privacy account assumes that it cannot.
        """
        return 0 if self.privacy_epsilon else self.max_rows

    def list_changed(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` whose values are not the defaults."""
        fields = Settings.model_fields
        return [name for name in names if getattr(self, name) != fields[name].default]

    def with_overrides(self, **overrides: Any) -> Settings:
        """Return a validated copy with `overrides` applied."""
        return validate_options(Settings, self.model_dump() | overrides)

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy with those `defaults` that the user did not set. They remain unset."""
        values = {name: defaults[name] for name in defaults.keys() - self.model_fields_set}
        settings = self.model_copy(update=values)
        settings.model_fields_set.difference_update(values)
        return settings

    def to_resolved_dict(self) -> dict[str, Any]:
        """Return every value, including defaults, so that a later release repeats the same run."""
        options = {
            owner: _to_toml_table(self.model_copy(update={"model": owner}).create_model())
            for owner in self._list_model_owners()
        } | {self.strategy: _to_toml_table(self.create_strategy())}
        rounds = options[self.strategy].pop("rounds")
        return _to_toml_table(self) | {"rounds": rounds, "options": options}

    def to_toml(self) -> str:
        """Return the content of `config.toml`."""
        return tomli_w.dumps({"format": CONFIG_FORMAT_VERSION} | self.to_resolved_dict())


def load_settings(config: Path | None = None, **overrides: Any) -> Settings:
    """Merge the defaults, the TOML file `config` and `overrides`, in increasing precedence.

    An override of None is ignored.
    """
    values = _read_config(config) if config else {}
    values |= {name: value for name, value in overrides.items() if value is not None}
    settings = validate_options(Settings, values)
    if settings.options:
        settings.create_strategy()  # Validates its options.
    if settings.model in settings.options:  # Creating another model would import it needlessly.
        settings.create_model()
    # A file may be that of a stored run, which must still resume.
    has_epochs = overrides.get("local_epochs") and settings.list_changed(["local_epochs"])
    if has_epochs and settings.model != "auto" and not MODELS[settings.model].uses_local_epochs:
        raise InputError(
            f"--local-epochs {settings.local_epochs} applies only to a neural network, and not to "
            f"--model {settings.model}. Remove one of the options.",
            ErrorCode.CONFLICTING_OPTIONS,
        )
    return settings


def upgrade_settings(stored: dict[str, Any], source: str) -> dict[str, Any]:
    """Migrate the settings of a TOML file or a checkpoint."""

    def list_effective_options(owner: str) -> set[str] | None:
        if not (options_type := STRATEGIES.get(owner) or MODELS.get(owner)):
            return None
        unused_names = get_unused_options(owner, stored.get("privacy_epsilon"))
        return set(options_type.model_fields) - unused_names

    return migrate_config(stored, source, list_effective_options)


def get_unused_options(owner: str, privacy_epsilon: object) -> frozenset[str]:
    """Return the options of a model or strategy that cannot affect a run with this privacy."""
    is_private = privacy_epsilon and owner in STRATEGIES and STRATEGIES[owner].supports_privacy
    return _UNUSED_WITH_PRIVACY if is_private else frozenset()


def _read_config(path: Path) -> dict[str, Any]:
    content = read_document_bytes(path, MAX_CONFIG_BYTES)
    try:
        values = parse_toml(content.decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(
            f"{path}: is not valid TOML ({error}).", ErrorCode.MALFORMED_INPUT
        ) from error
    for name in values.keys() & PATH_OPTIONS:
        values[name] = _resolve_paths(path.parent, values[name])
    return upgrade_settings(values, str(path))


def _resolve_paths(directory: Path, paths: Any) -> Any:
    """Resolve a path, or a list of paths, relative to `directory`."""
    if isinstance(paths, list):
        return [_resolve_paths(directory, path) for path in paths]
    return str(directory / Path(str(paths)).expanduser())


def _to_toml_table(options: BaseOptions) -> dict[str, Any]:
    """Dump `options` without None, which TOML lacks. None over another default becomes `false`."""
    fields = type(options).model_fields
    return {
        name: False if value is None else value
        for name, value in options.model_dump(mode="json").items()
        if value is not None or fields[name].default is not None
    }
