"""`DataDomain`: what differs between tables, traffic and imagery, and the registry of domains.

This half needs no training library. `DataDomain.training` names the half that does.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pkgutil import resolve_name
from typing import Any, ClassVar

from vedette.errors import ErrorCode, InputError
from vedette.io.tables.table import DataSource
from vedette.scoring.detector import Detector
from vedette.scoring.site_calibration import calibrate_threshold
from vedette.scoring.sources import ScoringSource, TableSource
from vedette.storage.model_file import ModelFile

DOMAINS = {
    "traffic": "vedette.traffic.domain:TrafficDomain",
    "imagery": "vedette.imagery.domain:ImageryDomain",
    "tabular": "vedette.tabular.domain:TabularDomain",
}
"""In the order of detection. The last matches every source and model."""


class DataDomain(ABC):
    name: ClassVar[str]
    data_description: ClassVar[str]
    """Completes "The site has ..."."""
    row_noun: ClassVar[str]
    training: ClassVar[str]
    """The import path of the domain's `DomainTraining`."""
    selecting_option: ClassVar[str | None] = None
    """A training option that selects this domain whatever the sources are."""
    export_limitation: ClassVar[str | None] = None
    """Why the domain's models cannot be exported to ONNX, if they cannot."""

    @abstractmethod
    def matches_source(self, source: DataSource) -> bool: ...

    @abstractmethod
    def matches_model(self, model_file: ModelFile) -> bool: ...

    @abstractmethod
    def describe_source(self, source: DataSource, label: str | None) -> dict[str, Any]:
        """Return what `vedette inspect` shows of `source`."""

    def describe_model(self, model_file: ModelFile) -> dict[str, Any]:
        """Return the domain's entries in what `vedette inspect` shows of a model."""
        return {}

    def create_detector(self, model_file: ModelFile) -> Detector:
        return Detector(model_file)

    def open_source(self, detector: Detector, source: DataSource) -> ScoringSource:
        """Open `source` for scoring. Every domain accepts a frame of the model's own columns."""
        return TableSource(detector, source)

    def calibrate_model(
        self,
        detector: Detector,
        sources: Sequence[DataSource],
        false_alarm_rate: float,
        options: Mapping[str, Any],
    ) -> ModelFile:
        """Fit the thresholds to one site. `options` has those of `calibrate` that were given."""
        self.reject_options(options.keys() - {"label", "held_out"})
        opened = (self.open_source(detector, source) for source in sources)
        return calibrate_threshold(
            detector.model_file,
            opened,
            options.get("label"),
            false_alarm_rate,
            "held_out" in options,
        )

    def reject_options(self, names: Iterable[str]) -> None:
        """Raise `InputError` if `names` is not empty."""
        for name in sorted(names):
            flag = name.removesuffix("_path").replace("_", "-")
            raise InputError(
                f"--{flag} does not apply to {self.data_description}. Remove it.",
                ErrorCode.CONFLICTING_OPTIONS,
            )

    def create_model_mismatch_error(self) -> InputError:
        """Return the error for this domain's data given to a model of another domain."""
        return InputError(
            f"This model was not trained on {self.data_description}, so it cannot score them. "
            "Train a model on them: vedette train DATA -o RUN",
            ErrorCode.DOMAIN_MISMATCH,
        )


@cache
def get_domain(name: str) -> DataDomain:
    domain: DataDomain = resolve_name(DOMAINS[name])()
    return domain


def find_source_domain(sources: Sequence[DataSource]) -> DataDomain:
    """Return the first domain that matches any of `sources`."""
    domains = map(get_domain, DOMAINS)
    return next(domain for domain in domains if any(map(domain.matches_source, sources)))


def find_model_domain(model_file: ModelFile) -> DataDomain:
    return next(domain for domain in map(get_domain, DOMAINS) if domain.matches_model(model_file))


def open_detector(model_file: ModelFile) -> Detector:
    return find_model_domain(model_file).create_detector(model_file)
