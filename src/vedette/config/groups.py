"""The settings of a run, declared once in typed groups.

`Settings` validates these declarations with pydantic. The command-line options and the reference
page are generated from them, so this module must import no library, not even pydantic: that would
slow `vedette --help`.
"""

import dataclasses
import re
from annotationlib import get_annotations
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from vedette.config.limits import DEFAULT_MAX_ROW_COUNT
from vedette.errors import ErrorCode, InputError
from vedette.registry import MODELS, STRATEGIES

MAX_EPOCHS = 1000
_SPLIT_PATTERN = re.compile(r"iid|dirichlet:(?=[\d.]*[1-9])\d*\.?\d+(e-?\d)?|classes:[1-9]\d*")


class OptionSpec(NamedTuple):
    """One setting's declaration."""

    name: str
    annotation: Any
    default: Any
    description: str
    metavar: str | None
    """The value's placeholder in the help. None if the setting has no flag."""
    is_path: bool
    is_table_only: bool


def declare_option(
    default: Any,
    metavar: str | None,
    description: str,
    *,
    is_path: bool = False,
    is_table_only: bool = False,
    **constraints: float | str,
) -> Any:
    """Declare a field of an `OptionGroup`. `constraints` are keywords of `pydantic.Field`."""
    traits = {"metavar": metavar, "is_path": is_path, "is_table_only": is_table_only}
    return dataclasses.field(
        default=default, metadata={"description": description} | traits | constraints
    )


def insert_registry_names(description: str) -> str:
    """Replace `{models}` and `{strategies}` with the registered names, including plugins."""
    description = description.replace("{models}", ", ".join(MODELS))
    return description.replace("{strategies}", ", ".join(STRATEGIES))


def format_flag(option_name: str) -> str:
    """Return, for example, `--test-share` for `test_share`."""
    return f"--{option_name.replace('_', '-')}"


@dataclasses.dataclass(frozen=True)
class _BeforeValidator:
    """`pydantic.BeforeValidator`, without importing pydantic until it builds a schema."""

    function: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, source_type: Any, handler: Any) -> Any:
        from pydantic import BeforeValidator

        return handler.generate_schema(Annotated[source_type, BeforeValidator(self.function)])


def _split_on_commas(names: Any) -> Any:
    return [name for name in names.split(",") if name.strip()] if isinstance(names, str) else names


def _split_items_on_commas(items: Any) -> Any:
    is_string_list = isinstance(items, list | tuple) and all(type(item) is str for item in items)
    return _split_on_commas(",".join(items) if is_string_list else items)


def _split_paths(paths: Any) -> Any:
    """Return a list of absolute paths. The name of an existing file may contain a comma."""
    if isinstance(paths, str | Path):
        paths = [paths] if Path(paths).is_file() else _split_on_commas(str(paths))
    if isinstance(paths, list | tuple) and all(isinstance(path, str | Path) for path in paths):
        return [str(Path(path).expanduser().absolute()) for path in paths]
    return paths


def _convert_boolean_to_string(value: Any) -> Any:
    return str(value) if isinstance(value, bool) else value


NameList = Annotated[tuple[str, ...], _BeforeValidator(_split_on_commas)]
"""A sequence of names, or one comma-separated string."""
CidrList = Annotated[tuple[str, ...], _BeforeValidator(_split_items_on_commas)]
"""One or more comma-separated strings of CIDR blocks."""
PathList = Annotated[tuple[str, ...], _BeforeValidator(_split_paths)]
"""A path, a comma-separated string of paths, or a sequence of paths."""
ClassName = Annotated[str, _BeforeValidator(_convert_boolean_to_string)]


class OptionGroup:
    """Related settings, with the rules that span several of them."""

    title: ClassVar[str]
    """The heading in the help and in the reference."""

    def check_consistency(self) -> None:
        """Raise `InputError` if this group's values cannot be used together."""


class DataOptions(OptionGroup):
    title = "Data and tables"

    data: tuple[str, ...] = declare_option(
        (), None, "A file or directory for each site.", is_path=True
    )
    test: str | None = declare_option(
        None, "DATA", "Additional labeled data to evaluate on.", is_path=True
    )
    label: str | None = declare_option(
        None, "COL", "The label column. Flow logs and known datasets need none."
    )
    normal: ClassName | None = declare_option(
        None,
        "VALUE",
        "The class that must not alert. Default: normal or benign.",
        is_table_only=True,
    )
    classes: Literal["binary", "family", "type"] | None = declare_option(
        None, "LEVEL", "The granularity of attack classes. Default: the dataset's, or type."
    )
    ignore: NameList = declare_option((), "COL,...", "Columns to exclude.", is_table_only=True)
    keep: NameList = declare_option(
        (),
        "COL,...",
        "Columns to use although they resemble identifiers or labels.",
        is_table_only=True,
    )
    drop_duplicates: bool = declare_option(False, "", "Remove duplicate rows.", is_table_only=True)
    smote: bool = declare_option(
        False, "", "Oversample each site's minority classes with SMOTE.", is_table_only=True
    )


class TrafficOptions(OptionGroup):
    title = "Network traffic"

    labels: str | None = declare_option(
        None,
        "FILE",
        "Flow labels: Suricata alerts, or a CSV of address, start, end and class.",
        is_path=True,
    )
    home_net: CidrList = declare_option(
        (), "CIDR,...", "The monitored network. Default: inferred from the logs."
    )
    previous_run: str | None = declare_option(
        None, "DIR", "An earlier run, for its domains' ages and its rankings.", is_path=True
    )
    verdicts: PathList = declare_option(
        (), "STORE,...", "Incident stores, whose verdicts teach every site's ranker.", is_path=True
    )
    alerts_per_day: float = declare_option(
        10.0, "N", "Each site's alert budget, in incidents per day.", gt=0
    )


class ImageryOptions(OptionGroup):
    title = "Imagery"

    pipeline: Literal["default", "paper"] | None = declare_option(
        None, "NAME", "The embedding pipeline. paper uses an edge crop, Xception and DenseNet201."
    )
    # The pattern excludes paths, because sites receive this value from the coordinator.
    backbone: str | None = declare_option(
        None,
        "NAME",
        "The pretrained network: a timm name or, except in a config file, a path.",
        pattern=r"^\w[\w.-]*(,\w[\w.-]*){0,3}$",
    )
    backbone_path: str | None = declare_option(
        None, None, "A directory or model file that contains the backbone.", is_path=True
    )
    image_size: int | None = declare_option(
        None, "N", "Resize every tile to N by N pixels. Default: 64.", ge=16, le=512
    )
    pixel_size: float | None = declare_option(
        None, "METERS", "The tiles' ground resolution. Default: from their tags.", gt=0
    )
    bands: str | None = declare_option(
        None, "R,G,B", "The TIFF bands to use, such as 4,3,2. Default: from its tags."
    )
    white: float | None = declare_option(
        None, "VALUE", "The white level of tiles with more than 8 bits per sample.", gt=0
    )
    polygons: str | None = declare_option(
        None, "FILE", "GeoJSON polygons that label the scenes in DATA.", is_path=True
    )
    tile: int | None = declare_option(
        None, "N", "The side, in pixels, of the tiles cut from labeled scenes.", ge=4, le=4096
    )


class SimulationOptions(OptionGroup):
    title = "Simulated sites"

    sites: int | None = declare_option(
        None, "N", "Pool DATA and partition its rows across N simulated sites.", ge=1, le=10_000
    )
    split: str | None = declare_option(
        None, "SCHEME", "The partition of --sites: iid, dirichlet:ALPHA or classes:K. Default: iid."
    )
    site_column: str | None = declare_option(
        None, "COL", "The column that names each row's site.", is_table_only=True
    )
    local_epochs: str = declare_option("1", "N|LOW-HIGH", "Local epochs per round.")
    miss_rate: float = declare_option(
        0.0, "P", "The probability that a site misses a round.", ge=0, lt=1
    )

    @property
    def epoch_range(self) -> tuple[int, int]:
        """The minimum and the maximum of `local_epochs`."""
        minimum, _, maximum = self.local_epochs.partition("-")
        return int(minimum), int(maximum or minimum)

    def check_consistency(self) -> None:
        """Reject a malformed --split or --local-epochs, and conflicting site options."""
        if self.split is not None and not _SPLIT_PATTERN.fullmatch(self.split):
            raise InputError(
                f"Invalid --split {self.split!r}. Use iid, dirichlet:ALPHA or classes:K, with "
                "ALPHA and K above 0.",
                ErrorCode.INVALID_OPTION,
            )
        if self.sites and self.site_column:
            raise InputError(
                "Specify --sites or --site-column, not both.", ErrorCode.CONFLICTING_OPTIONS
            )
        if self.split and not self.sites:
            raise InputError(
                "--split requires --sites, the number of simulated sites.", ErrorCode.MISSING_OPTION
            )
        is_parsable = re.fullmatch(r"\d+(-\d+)?", self.local_epochs)
        if not (is_parsable and 1 <= self.epoch_range[0] <= self.epoch_range[1] <= MAX_EPOCHS):
            raise InputError(
                f"Invalid --local-epochs {self.local_epochs!r}. Use N or LOW-HIGH, from 1 to "
                f"{MAX_EPOCHS}.",
                ErrorCode.INVALID_OPTION,
            )


class SplitOptions(OptionGroup):
    title = "Held-out splits"

    group_column: str | None = declare_option(
        None, "COL", "Hold out entire groups, such as sessions or patients.", is_table_only=True
    )
    time_column: str | None = declare_option(
        None, "COL", "Hold out each site's most recent rows.", is_table_only=True
    )
    test_share: float = declare_option(
        0.1, "P", "The fraction of rows held out for testing.", ge=0, le=0.5
    )
    validation_share: float | None = declare_option(
        None,
        None,
        "The fraction of rows held out for validation. Default: 0.1 to 0.25.",
        gt=0,
        le=0.4,
    )

    def check_consistency(self) -> None:
        """Reject --group-column together with --time-column."""
        if self.group_column and self.time_column:
            raise InputError(
                "Specify --group-column or --time-column, not both.", ErrorCode.CONFLICTING_OPTIONS
            )


class TrainingOptions(OptionGroup):
    title = "Training"

    model: str = declare_option("auto", "NAME", "The model family: {models}.")
    strategy: str = declare_option("fair", "NAME", "The federated strategy: {strategies}.")
    rounds: int | None = declare_option(
        None,
        "N",
        "Training rounds. Default: 150 for fair (300 with inception), 5 for fedma, otherwise 30.",
        gt=0,
    )
    seed: int = declare_option(
        0, "N", "The random seed. The same seed reproduces a run.", ge=0, lt=2**31
    )
    false_alarm_rate: float = declare_option(
        0.01,
        "P",
        "The fraction of normal rows that may alert. Default: 0.01, or 0.001 for traffic.",
        gt=0,
        lt=1,
    )
    max_rows: int = declare_option(
        DEFAULT_MAX_ROW_COUNT,
        "N",
        "The rows or flows to hold in memory. Larger input is sampled. 0 holds all.",
        ge=0,
    )
    adapt: bool = declare_option(True, None, "Train a personalized model for each site.")
    device: Literal["auto", "cpu", "cuda"] = declare_option(
        "auto", "NAME", "The training device. auto is the CPU."
    )

    def check_consistency(self) -> None:
        """Reject an unknown --model or --strategy, and a model that FedMA cannot match."""
        for flag, name, registry in (
            ("--model", self.model, MODELS),
            ("--strategy", self.strategy, STRATEGIES),
        ):
            if name not in registry:
                raise InputError(
                    f"Unknown {flag} {name!r}. Use one of {', '.join(registry)}.",
                    ErrorCode.INVALID_OPTION,
                )
        if self.strategy == "fedma" and not MODELS[self.model].supports_fedma:
            supported = ", ".join(name for name, model in MODELS.items() if model.supports_fedma)
            raise InputError(
                f"--strategy fedma cannot match the units of --model {self.model}. Use another "
                f"strategy, or one of the models {supported}.",
                ErrorCode.CONFLICTING_OPTIONS,
            )


class ProtectionOptions(OptionGroup):
    title = "Protections"

    aggregate: Literal["bounded", "mean", "median", "trimmed-mean", "multi-krum"] = declare_option(
        "bounded", "RULE", "The aggregation rule."
    )
    secure_aggregation: bool = declare_option(
        False, "", "Mask the sites' replies, so that the coordinator learns only their sums."
    )
    privacy_epsilon: float | None = declare_option(
        None, "E", "Enable differential privacy with this ε. Smaller is stronger.", ge=0.1, le=100
    )
    privacy_delta: float = declare_option(
        1e-6, "D", "The δ of --privacy-epsilon.", ge=1e-12, le=1e-3
    )


OPTION_GROUPS = tuple(OptionGroup.__subclasses__())
"""In the order of `config.toml`."""


def iter_options(*groups: type[OptionGroup]) -> Iterator[OptionSpec]:
    """Yield the declaration of each setting in `groups`."""
    for group in groups:
        for name, annotation in get_annotations(group).items():
            field = vars(group)[name]
            traits = {
                key: field.metadata[key] for key in field.metadata.keys() & OptionSpec._fields
            }
            yield OptionSpec(name, annotation, field.default, **traits)
