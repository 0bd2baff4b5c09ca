"""`Site`: one site's rows, in the state to which the run's queries have brought them."""

import hashlib
import json
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from vedette.config.settings import Settings
from vedette.features import statistics
from vedette.features.audit import RowDigests
from vedette.features.encoders import Encoder
from vedette.features.labels import UNLABELED, LabelSchema
from vedette.features.schema import MIN_ROWS_TO_DISCLOSE, MIN_ROWS_TO_JOIN, Records, Schema
from vedette.federation import splits
from vedette.federation.dataset import SiteDataset
from vedette.federation.examples import Examples, oversample_classes
from vedette.federation.randomness import create_rng
from vedette.federation.small_classes import WithheldRows, select_withheld_rows
from vedette.federation.splits import Split
from vedette.scoring.calibration import Calibration
from vedette.scoring.detector import Detector
from vedette.scoring.domain import open_detector
from vedette.scoring.gain import SiteGain
from vedette.scoring.metrics import ConfusionCounts
from vedette.scoring.site_accuracy import coarsen_correct_count
from vedette.scoring.site_calibration import MIN_SITE_ROW_COUNT, fit_site_calibration
from vedette.section import Array, Arrays, Section, Sections
from vedette.storage.model_file import ModelFile

if TYPE_CHECKING:
    from vedette.federation.model_family import ModelSpec

OMITTED_FRACTION = 0.2
"""Of a site's rows, in a secret sample. See `protections.sampling`."""
UNLISTED_SITE_COUNT = 1 << 30
"""In `Site.row_site_counts`, stands for every site."""


class _Extensible:
    """Holds state that belongs to other modules, such as an algorithm's or a protection's."""

    def __init__(self) -> None:
        self._extensions: dict[object, Any] = {}

    def get_extension[Extension](self, factory: Callable[[Self], Extension]) -> Extension:
        """Return `factory(self)`, which is called once."""
        if factory not in self._extensions:
            self._extensions[factory] = factory(self)
        return self._extensions[factory]  # type: ignore[no-any-return]


class SiteResources(_Extensible):
    """What the sites of one process share. In a simulation that is all of them."""

    spec: ModelSpec

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.model, self.strategy = settings.create_model(), settings.create_strategy()
        self.algorithm_type = self.model.get_algorithm_type(settings)
        self._last_opened: tuple[Sections, Detector] | None = None

    @property
    def has_spec(self) -> bool:
        return hasattr(self, "spec")

    def open_detector(self, model: Sections) -> Detector:
        """Simulated sites all receive the same section objects, so the weights are packed once."""
        last = self._last_opened
        if not last or list(map(id, last[0].values())) != list(map(id, model.values())):
            last = self._last_opened = model, open_detector(ModelFile.from_sections(model))
        return last[1]


class Site(_Extensible):
    """The methods here send nothing. A data domain overrides those that differ for its rows."""

    min_calibration_rows: float = MIN_SITE_ROW_COUNT
    """The normal validation rows from which the site's threshold may differ from the shared one."""

    is_networked = False
    """False for a simulated site, whose replies never leave the process."""

    # The preparation's queries set these, in this order. `Query.requires` declares the order.
    labels: LabelSchema
    row_classes: Array
    digests: RowDigests | None = None
    row_splits: Array
    schema: Schema
    records: Records
    encoder: Encoder
    inputs: Records

    withheld: WithheldRows | None = None
    """Set in a result of `withhold_small_classes`, where these rows are unlabeled."""
    rare_classes: Sequence[int] = ()
    """Those of a networked site's classes that have too few training rows even in a secure sum."""
    sample_key: str | None = None
    """Selects the secret sample outside which the site's rows are unlabeled."""
    row_site_counts: Array | int = UNLISTED_SITE_COUNT
    """For each row, the fewest sites that name its class or one of its category values."""
    absent_site_count = 0
    """The sites in those counts that the current sum lacks."""

    def __init__(self, dataset: SiteDataset, resources: SiteResources) -> None:
        super().__init__()
        self.name, self.dataset = dataset.name, dataset
        self.resources, self.settings = resources, resources.settings
        min_epochs, max_epochs = self.settings.epoch_range
        rng = create_rng(self.settings.seed, self.name, "epochs")
        self.local_epochs = int(rng.integers(min_epochs, max_epochs + 1))
        self.algorithm_state: Arrays = {}
        """Checkpointed between rounds. It is replaced, never mutated."""
        self.personalized_model: ModelFile | None = None
        self.gain: SiteGain | None = None
        """Set at the end of a run on labeled data, even if the coordinator may not see it."""

    def with_resources(self, resources: SiteResources) -> Self:
        """Return a site of the same rows and splits for another model, without extensions."""
        site = copy(self)
        site.resources, site.settings, site._extensions = resources, resources.settings, {}
        return site

    def sample_rows(self, key: str, absent_site_count: int) -> Self:
        """Return the site with only the secret sample of its rows that `key` selects."""
        site = self.with_resources(self.resources)
        site.sample_key, site.absent_site_count = key, absent_site_count
        site.row_classes = site.omit_unsampled_rows(self.row_classes)
        # A class's other rows may have left with a site, so any small one can now be rare.
        site.rare_classes = range(len(self.labels.classes))
        return site

    def omit_unsampled_rows(self, row_classes: Array) -> Array:
        if self.sample_key is None:
            return row_classes
        is_omitted = self.create_sample_rng().random(len(row_classes)) < OMITTED_FRACTION
        return np.where(is_omitted, UNLABELED, row_classes)

    def create_sample_rng(self) -> np.random.Generator:
        """The rows are the secret, so a restarted site selects the same sample."""
        return create_rng(int(self.dataset.frame.hash_rows().sum()), str(self.sample_key))

    def find_traceable_rows(self) -> Array:
        """Mark the rows with a class or a value that no other site in the sum may have."""
        is_traceable = self.row_site_counts <= 1 + self.absent_site_count
        return np.asarray(is_traceable & (self.row_classes != UNLABELED))

    def withhold_rare_classes(self) -> Self:
        """Return the site without the small classes whose training rows a secure sum would show."""
        is_eligible = np.zeros((len(Split), len(self.labels.classes)), bool)
        is_eligible[Split.TRAIN, list(self.rare_classes)] = True
        is_eligible[Split.TRAIN, self.row_classes[self.find_traceable_rows()]] = True
        return self.withhold_small_classes(is_eligible) if is_eligible.any() else self

    def withhold_small_classes(self, is_eligible: Array | bool = True) -> Self:
        """Return the site as its unmasked replies describe it: without a split's small classes."""
        if not self.is_networked:
            return self
        classes, class_count = self.get_all_row_classes(), len(self.labels.classes)
        withheld = select_withheld_rows(classes, self.row_splits, class_count, is_eligible)
        if not withheld.is_withheld.any():
            return self
        site = self.with_resources(self.resources)
        site.withheld = withheld
        site.row_classes = np.where(withheld.is_withheld, UNLABELED, classes)
        return site

    def get_all_row_classes(self) -> Array:
        """Return `row_classes` with those of any withheld rows."""
        return self.withheld.row_classes if self.withheld else self.row_classes

    def report_correct_count(self, row_count: int, correct_count: int) -> int:
        """Return `correct_count`, coarsened if a coordinator can read it as this site's."""
        is_readable = self.is_networked and not self.settings.secure_aggregation
        return coarsen_correct_count(row_count, correct_count) if is_readable else correct_count

    def assign_splits(self, plan: Section) -> Array:
        """Return each row's `Split`."""
        return splits.assign_row_splits(
            self.dataset, self.row_classes, plan, self.settings, self.digests
        )

    def get_row_indices(self, split: Split, normal_only: bool = False) -> Array:
        """Return labeled rows' indices. Without a normal class, `normal_only` selects them all."""
        if normal_only and self.labels.has_normal_class:
            return np.flatnonzero((self.row_splits == split) & (self.row_classes == 0))
        return np.flatnonzero((self.row_splits == split) & (self.row_classes != UNLABELED))

    @cached_property
    def has_training_rows(self) -> bool:
        return bool(len(self.get_row_indices(Split.TRAIN)))

    def misses_round(self, round_number: int) -> bool:
        """Return True if the site is absent in this round under the simulated `--miss-rate`."""
        seed, miss_rate = self.settings.seed, self.settings.miss_rate
        return (
            bool(miss_rate)
            and create_rng(seed, self.name, round_number, "miss").random() < miss_rate
        )

    @property
    def omits_small_groups(self) -> bool:
        """True for a networked site, and for a simulated one that is large enough to be one."""
        return self.is_networked or self.dataset.frame.height >= MIN_ROWS_TO_JOIN

    def select_summarized_rows(self, normal_only: bool) -> Array:
        """Return all training rows or, with `normal_only`, those of no small class."""
        row_indices = self.get_row_indices(Split.TRAIN, normal_only)
        if self.withheld and not normal_only:  # Such a summary does not tell classes apart.
            is_withheld = self.withheld.is_withheld & (self.row_splits == Split.TRAIN)
            return np.union1d(row_indices, np.flatnonzero(is_withheld))
        if not (normal_only and self.omits_small_groups):
            return row_indices
        classes = self.row_classes[row_indices]
        return np.asarray(row_indices[np.bincount(classes)[classes] >= MIN_ROWS_TO_DISCLOSE])

    def sum_moments(self, row_indices: Array, with_pairs: bool) -> Arrays:
        return statistics.sum_moments(self.inputs.numeric_features[row_indices], with_pairs)

    def get_examples(self, split: Split, window_size: int = 1) -> Examples:
        if split == Split.TRAIN and self.settings.smote:
            return self.get_extension(Site._oversample_training_rows)
        return Examples(self.inputs, self.row_classes, self.get_row_indices(split), window_size)

    def _oversample_training_rows(self) -> Examples:
        row_indices = self.get_row_indices(Split.TRAIN)
        rng = create_rng(self.settings.seed, self.name, "smote")
        return oversample_classes(
            self.records.take_rows(row_indices), self.row_classes[row_indices], self.encoder, rng
        )

    def compute_outputs(self, detector: Detector, row_indices: Array) -> tuple[Array, Array]:
        if detector.engine.window_size == 1:
            return detector.compute_outputs(self.records.take_rows(row_indices))
        return detector.compute_outputs_for_rows(self.records, row_indices)

    def count_predictions(self, model: ModelFile | Detector, split: Split) -> ConfusionCounts:
        detector = model if isinstance(model, Detector) else open_detector(model)
        row_indices, classes = self.get_row_indices(split), self.labels.classes
        decisions = detector.classify_batch(*self.compute_outputs(detector, row_indices))
        return ConfusionCounts.from_decisions(
            self.row_classes[row_indices], classes, decisions, len(classes)
        )

    def calibrate_model(self, model_file: ModelFile) -> ModelFile:
        """Return the model with this site's threshold."""
        normal_scores, _ = self.count_predictions(model_file, Split.VALIDATION).score_histograms
        shared = Calibration.from_section(model_file.extra_sections["calibration"])
        calibration = fit_site_calibration(shared, normal_scores, self.settings.false_alarm_rate)
        return model_file.with_sections(calibration=calibration.to_section())

    def localize_models(self, shared: ModelFile) -> tuple[ModelFile, ModelFile]:
        """Return the shared and the personalized model, as a networked site stores them."""
        return shared, self.create_own_model(shared)

    def create_own_model(self, shared: ModelFile) -> ModelFile:
        """Return the personalized model, which is never sent."""
        return self.personalized_model or shared

    def compute_fingerprint(self) -> str:
        """Return a digest of everything about the site's rows that training depends on."""
        metadata = [self.schema.to_section().metadata, self.labels.classes]
        digest = hashlib.sha256(json.dumps(metadata).encode())
        for values in (*self.records.to_column_major(), self.row_classes, self.row_splits):
            digest.update(values.data)
        return digest.hexdigest()
