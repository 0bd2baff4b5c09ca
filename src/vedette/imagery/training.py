"""Training on images: one backbone for all sites, a head on its embeddings, and a novelty model."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from pydantic import BaseModel

from vedette.config.settings import TRAFFIC_OPTIONS, Settings
from vedette.errors import ErrorCode, InputError
from vedette.features.encoders import Encoder, PiecewiseLinearEncoder, serialize_encoder
from vedette.features.labels import LabelSchema, merge_labels
from vedette.federation.coordinator import Federation
from vedette.federation.network.policy import SitePolicy
from vedette.federation.queries.evaluation import COUNT_SIGNALS
from vedette.federation.queries.interpretation import SUM_LOG_LOSSES
from vedette.federation.queries.preparation import (
    DESCRIBE,
    SET_ENCODER,
    SiteDescription,
    aggregate_moments,
)
from vedette.federation.query import Unsupported
from vedette.federation.reply_validation import expect_metadata
from vedette.federation.site import Site
from vedette.federation.splits import Split
from vedette.imagery.dataset import ImageDataset, open_configured_backbone, read_image_dataset
from vedette.imagery.detector import ImageDetector
from vedette.imagery.domain import iter_embeddings
from vedette.imagery.image_sets import BLOCK_COLUMN, CLASS_COLUMN, ImageSet
from vedette.imagery.metadata import ImageMetadata, StoredImageMetadata, merge_image_metadata
from vedette.imagery.novelty import sum_class_moments
from vedette.imagery.novelty_training import compute_novelty_threshold, fit_novelty_model
from vedette.io.tables.table import DataSource
from vedette.section import Array, Arrays, Section
from vedette.storage.model_file import ModelFile
from vedette.training.domain import (
    DomainTraining,
    LabelAgreement,
    SiteDescriptions,
    check_class_grouping,
)
from vedette.training.feature_selection import ColumnSelection, FeatureSelection, select_features
from vedette.training.preparation import Preparation
from vedette.training.site_gain import MEASURE_GAIN

_RELATIVE_MARGIN = 0.0005
"""Widens each column's range, so that a constant column has a nonempty segment."""


class ImageSite(Site):
    def select_summarized_rows(self, normal_only: bool) -> Array:
        """Use all training rows if every class is too small. `join` rejects such a site."""
        row_indices = super().select_summarized_rows(normal_only)
        return row_indices if len(row_indices) else self.get_row_indices(Split.TRAIN, normal_only)

    def sum_moments(self, row_indices: Array, with_pairs: bool) -> Arrays:
        """Novelty needs the cross products of each class, not those of all rows."""
        moments = super().sum_moments(row_indices, with_pairs=False)
        if not with_pairs:
            return moments
        return moments | sum_class_moments(
            self.inputs.numeric_features[row_indices],
            embedding_width=self.records.numeric_features.shape[1],
            labels=self.row_classes[row_indices],
            class_count=len(self.labels.classes),
        )

    def localize_models(self, shared: ModelFile) -> tuple[ModelFile, ModelFile]:
        """The site runs the backbone graph that it built, not the coordinator's."""
        backbone = open_configured_backbone(self.settings).section
        shared, personalized = super().localize_models(shared)
        return (
            shared.with_sections(backbone=backbone),
            personalized.with_sections(backbone=backbone),
        )


class _ImageSummary(BaseModel):
    look: StoredImageMetadata
    pin: str


class _ImageDescription(SiteDescription):
    images: _ImageSummary


class ImageryTraining(DomainTraining):
    site_type = ImageSite
    queries = (
        replace(
            DESCRIBE,
            validate_reply=expect_metadata(_ImageDescription),
            privacy=Unsupported("a site describes its images without noise"),
        ),
        SUM_LOG_LOSSES,
        MEASURE_GAIN,
    )
    rejected_options = TRAFFIC_OPTIONS

    def resolve_settings(self, settings: Settings) -> Settings:
        settings = super().resolve_settings(settings)
        if settings.polygons:  # Neighboring tiles are alike, so whole blocks are held out.
            return settings.with_overrides(group_column=settings.group_column or BLOCK_COLUMN)
        return settings

    def check_source(self, source: DataSource, settings: Settings) -> None:
        ImageSet(_require_path(source))

    def check_training_sources(self, sources: Sequence[DataSource], settings: Settings) -> None:
        if not settings.polygons:  # With polygons, the sources are scenes and not image sets.
            super().check_training_sources(sources, settings)

    def check_site_sources(self, sources: Sequence[DataSource], policy: SitePolicy) -> None:
        if not policy.polygons:  # A scene's tiles are counted once the run has set their size.
            image_count = sum(len(ImageSet(_require_path(source)).files) for source in sources)
            policy.check_row_count(image_count)

    def open_dataset(self, name: str, source: DataSource, settings: Settings) -> ImageDataset:
        return read_image_dataset(name, _require_path(source), settings)

    def check_networked_run(self, settings: Settings) -> None:
        if not settings.create_model().has_int8_inputs:
            raise InputError(
                f"--model {settings.model} cannot train on images across machines: `novel` needs "
                "a second encoder, and a site accepts only one. Use dual-engine, mlp or "
                "linear-svm.",
                ErrorCode.UNSUPPORTED_MODEL,
            )

    def merge_labels(self, descriptions: SiteDescriptions, settings: Settings) -> LabelSchema:
        """A directory named normal is a class like any other."""
        check_class_grouping(descriptions, settings)
        counts = [description["labels"] for description in descriptions.values()]
        return replace(merge_labels(CLASS_COLUMN, counts), has_normal_class=False)

    def fit_features(self, agreement: LabelAgreement) -> FeatureSelection:
        backbone = open_configured_backbone(agreement.federation.settings)
        for name, description in agreement.descriptions.items():
            if description["images"]["pin"] != backbone.weights_digest:
                backbone_names = ", ".join(backbone.section.metadata["names"])
                raise InputError(
                    f"Site {name!r} has different weights for {backbone_names}. "
                    "Specify the same directory or model with --backbone on every machine.",
                    ErrorCode.SITE_MISMATCH,
                )
        columns = ColumnSelection(backbone.columns, [], {})
        features = select_features(
            agreement.federation, columns, agreement.labels, retained_columns=backbone.columns
        )
        # Directories are always sorted by class, and an embedding is meant to predict it.
        if features.audit:
            features.audit.update({"sorted_by_label": False, "deciding_columns": {}})
        return features._replace(reports_leaks=False)

    def create_encoder(self, agreement: LabelAgreement, features: FeatureSelection) -> Encoder:
        if agreement.federation.model.has_int8_inputs:
            return _create_linear_encoder(features)
        return super().create_encoder(agreement, features)

    def complete_model(
        self, agreement: LabelAgreement, features: FeatureSelection, model_file: ModelFile
    ) -> ModelFile:
        metadata_by_site = {
            name: ImageMetadata.from_stored(description["images"]["look"])
            for name, description in agreement.descriptions.items()
        }
        model_file = model_file.with_sections(
            look=merge_image_metadata(metadata_by_site).to_section(),
            backbone=open_configured_backbone(agreement.federation.settings).section,
        )
        novelty = _fit_novelty_section(agreement.federation, model_file, features)
        return model_file.with_sections(novelty=novelty)

    def describe_data(self, preparation: Preparation) -> Iterator[str]:
        yield from super().describe_data(preparation)
        if not preparation.spec.model_file.extra_sections["look"].metadata["pixel_size"]:
            yield "The tiles do not state their ground resolution. For maps, set --pixel-size."

    def iter_test_features(self, model_file: ModelFile, test: DataSource) -> Iterator[pl.DataFrame]:
        return iter_embeddings(ImageDetector(model_file), test, thread_count=1)


def _require_path(source: DataSource) -> str | os.PathLike[str]:
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "A frame cannot be mixed with images. Specify a directory, zip archive or scene.",
            ErrorCode.DOMAIN_MISMATCH,
        )
    return source


def _fit_novelty_section(
    federation: Federation, model_file: ModelFile, features: FeatureSelection
) -> Section:
    """Fit the novelty model so that the run's `false_alarm_rate` of new tiles are novel.

    The sites must already use the encoder of `model_file`.
    """
    if isinstance(encoder := model_file.encoder, PiecewiseLinearEncoder):
        moments = aggregate_moments(federation, normal_pairs=True)
    else:  # Moments are computed from INT8 inputs, which this model does not take.
        encoder = _create_linear_encoder(features)
        federation.broadcast(SET_ENCODER, encoder=serialize_encoder(encoder))
        moments = aggregate_moments(federation, normal_pairs=True)
        federation.broadcast(SET_ENCODER, encoder=serialize_encoder(model_file.encoder))
    # The paper's pipeline embeds last layers only, which do not start with the mean color.
    use_color = not model_file.extra_sections["backbone"].metadata["edge_crop"]
    novelty_model = fit_novelty_model(moments, encoder, use_color)
    scoring_model = replace(model_file, extra_sections={"novelty": novelty_model.to_section()})
    _, counts = federation.aggregate(COUNT_SIGNALS, **scoring_model.to_sections())["cells"]
    threshold = compute_novelty_threshold(counts, federation.settings.false_alarm_rate)
    return replace(novelty_model, threshold=threshold).to_section()


def _create_linear_encoder(features: FeatureSelection) -> PiecewiseLinearEncoder:
    """Use one segment per column. Embeddings suit a linear head, and more segments overfit."""
    bounds = features.distributions.compute_quantiles([0.001, 0.999])
    margins = _RELATIVE_MARGIN * np.abs(bounds).max(axis=1) + 1e-6
    return PiecewiseLinearEncoder.from_distributions(
        list(bounds + np.outer(margins, [-1, 1])), features.distributions, features.schema
    )
