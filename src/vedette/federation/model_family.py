"""`ModelFamily`: what a kind of model implements to be trained by a federation."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar

from vedette.config.options import BaseOptions
from vedette.errors import BadMessageError
from vedette.features.encoders import Encoder
from vedette.features.schema import Schema
from vedette.features.statistics import NumericDistributions
from vedette.scoring.fusion import FisherFusion, Fusion, fit_tail
from vedette.section import Array, Arrays, Section, Sections
from vedette.storage.model_file import ModelFile, validate_required_sections
from vedette.storage.validation import InvalidSectionError

if TYPE_CHECKING:
    from vedette.config.settings import Settings
    from vedette.federation.algorithm import FederatedAlgorithm, Participants, RoundMetrics
    from vedette.federation.checkpoint import Checkpoint
    from vedette.federation.coordinator import Federation
    from vedette.federation.query import Query
    from vedette.federation.site import Site
    from vedette.scoring.metrics import Metrics


@dataclass(frozen=True)
class ModelSpec:
    """What the sites agree on before round 1."""

    model_file: ModelFile
    """The schema, the classes and the encoder, without parameters."""
    class_row_counts: Array
    """The training row count of each class."""
    input_moments: Arrays
    """The summed moments of the encoded inputs, if those are INT8."""

    def to_sections(self) -> Sections:
        return self.model_file.to_sections() | {
            "classes": Section({}, {"rows": self.class_row_counts}),
            "moments": Section({}, self.input_moments),
        }

    @classmethod
    def from_sections(cls, classes: Section, moments: Section, **model: Section) -> ModelSpec:
        return cls(ModelFile.from_sections(model), classes.arrays["rows"], moments.arrays)


class AnomalyDetectorType(Enum):
    """How a model scores rows that resemble no known class."""

    SUBSPACE = auto()
    """Fitted in closed form from the moments of normal rows, after the rounds."""
    AUTOENCODER = auto()
    """Trained during the rounds, so the model can train without labeled attacks."""


class ModelFamily(BaseOptions):
    """A kind of model, as `--model` names it. Its fields are its options."""

    anomaly_detector: ClassVar[AnomalyDetectorType | None] = None
    has_int8_inputs: ClassVar[bool] = False
    """True if `create_encoder` returns the piecewise-linear encoder."""
    supports_fedma: ClassVar[bool] = False
    """True if the network declares its permutation groups, which FedMA needs."""
    uses_strategy: ClassVar[bool] = False
    """True if `--strategy` determines the rounds."""
    uses_local_epochs: ClassVar[bool] = False
    uses_windows: ClassVar[bool] = False
    """True if a row's output depends on the rows before it."""
    supports_privacy: ClassVar[bool] = True
    """False rejects `--privacy-epsilon` even if the algorithm's queries support it."""
    member_names: ClassVar[tuple[str, ...]] = ()
    """The families that it blends. It extends the first, and has that one's options."""
    tuned_defaults: ClassVar[dict[str, dict[str, dict[str, Any]]]] = {}
    """By strategy, then by the options' owner: the defaults that this model replaces."""

    @abstractmethod
    def create_encoder(
        self, schema: Schema, distributions: NumericDistributions, has_normal: bool
    ) -> Encoder:
        """Build the input encoder from the pooled distribution of the numeric columns."""

    @abstractmethod
    def get_algorithm_type(self, settings: Settings) -> type[FederatedAlgorithm]:
        """Return the algorithm that trains this model under `settings`."""

    def list_queries(self, settings: Settings) -> Iterable[Query]:
        """Return the queries that training this model needs."""
        return self.get_algorithm_type(settings).queries

    def create_spec_sections(
        self, settings: Settings, schema: Schema, distributions: NumericDistributions
    ) -> Sections:
        """Return what the sites need before round 1, besides the encoder."""
        return {}

    def should_stop(self, spec: ModelSpec, history: list[RoundMetrics]) -> bool:
        """Return True to skip the remaining rounds, whichever algorithm runs them."""
        return False

    def add_members(
        self,
        federation: Federation,
        spec: ModelSpec,
        participants: Participants,
        best_metrics: RoundMetrics,
        checkpoint: Checkpoint | None,
    ) -> tuple[ModelFile, Metrics]:
        """Blend the trained model of `spec` with the other `member_names`, and report on them."""
        raise NotImplementedError

    def fit_anomaly_detector(self, normal_moments: Arrays) -> Arrays:
        """Return the parameters of an `AnomalyDetectorType.SUBSPACE`."""
        raise NotImplementedError

    def list_fusions(self, log_odds_counts: Array, anomaly_score_counts: Array) -> list[Fusion]:
        """Return candidate score fusions, best first, from histograms of normal rows' signals."""
        return [
            FisherFusion(
                fit_tail(log_odds_counts), fit_tail(anomaly_score_counts), anomaly_weight=0.0
            )
        ]

    def validate_parameters(self, site: Site, parameters: Section) -> None:
        """Raise `BadMessageError` unless `site` can safely run the coordinator's `parameters`."""
        sections = site.resources.spec.model_file.to_sections() | {"network": parameters}
        try:
            validate_required_sections(sections)
        except InvalidSectionError as error:
            raise BadMessageError(f"its model parameters are invalid ({error})") from error
