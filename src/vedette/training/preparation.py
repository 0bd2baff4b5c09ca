"""The steps before round 1, and the serialization of their result for checkpoints."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from vedette.errors import ErrorCode, InputError
from vedette.features.audit import AuditResult
from vedette.features.encoders import (
    Encoder,
    IdentityEncoder,
    PiecewiseLinearEncoder,
    serialize_encoder,
)
from vedette.features.statistics import QUANTILE_LEVELS, NumericDistributions
from vedette.federation.algorithm import Participants
from vedette.federation.coordinator import Federation
from vedette.federation.model_family import AnomalyDetectorType, ModelSpec
from vedette.federation.protections.privacy.postprocessing import create_too_few_rows_error
from vedette.federation.protections.robust.site_weights import scale_summary
from vedette.federation.protections.sampling.roster import SAMPLE_SECTION
from vedette.federation.queries.preparation import (
    COUNT_EXAMPLES,
    COUNT_ROWS,
    DESCRIBE,
    SET_ENCODER,
    SET_LABELS,
    SET_SAMPLE,
    SET_SPEC,
    create_sampling_section,
    send_class_site_counts,
)
from vedette.federation.splits import Split
from vedette.progress import format_count, format_names
from vedette.scoring.class_priors import SAMPLING_SECTION_NAME
from vedette.scoring.metrics import Metrics
from vedette.section import Array, Section, Sections, select_by_prefix, sum_sections
from vedette.storage.model_file import ModelFile
from vedette.training import statistics
from vedette.training.domain import DomainTraining, LabelAgreement

_SPEC_PREFIX, _MODEL_PREFIX = "blueprint ", "model "


@dataclass(frozen=True)
class Preparation:
    spec: ModelSpec
    needs_parameters: bool
    """False for the default traffic model without attack labels, which has only a baseline."""

    site_row_counts: Mapping[str, Array]
    """[splits, classes] by site. Under secure aggregation there is only the sum, as `ALL_SITES`.

    Of a networked site, only the total of each split is exact: see `summaries.site_sizes`.
    """

    site_epochs: Mapping[str, int]
    unlabeled_row_count: int
    outlier_count: int
    excluded_columns: Mapping[str, str]
    leaking_columns: Mapping[str, float]
    audit: AuditResult | None
    """None if the data domain or a protection has no audit."""

    flagged_sites: Mapping[str, str]

    def count_rows_by_class(self, split: Split) -> Array:
        return np.asarray(sum(counts[split] for counts in self.site_row_counts.values()))

    @property
    def participants(self) -> Participants:
        return Participants(self.site_row_counts, self.site_epochs)

    @property
    def row_count(self) -> int:
        return sum(int(counts.sum()) for counts in self.site_row_counts.values())

    def get_sampling_count(self, name: str) -> int:
        """Return one of `SAMPLING_COUNT_NAMES`, which are 0 if no site has a sample."""
        section = self.spec.model_file.extra_sections.get(SAMPLING_SECTION_NAME)
        return int(section.metadata[name]) if section else 0

    @property
    def sampled_row_count(self) -> int:
        return self.row_count + self.get_sampling_count("unused_test_rows")

    @property
    def input_row_count(self) -> int:
        return self.sampled_row_count + self.get_sampling_count("omitted_rows")

    def describe_size(self) -> str:
        model_file = self.spec.model_file
        return (
            f"{self.input_row_count:,} rows at {format_count(len(self.site_epochs), 'site')}, "
            f"{format_count(len(model_file.schema.columns), 'feature')}, and the classes "
            f"{format_names(model_file.labels.classes)}."
        )


def prepare_federation(federation: Federation, domain: DomainTraining) -> Preparation:
    """Have the sites agree on classes, splits, columns and encoding, and return the result."""
    descriptions = {name: reply.metadata for name, reply in federation.broadcast(DESCRIBE).items()}
    class_names = {name for description in descriptions.values() for name in description["labels"]}
    if federation.is_noisy and len(class_names) < 2:
        raise create_too_few_rows_error("to name two classes")
    labels = domain.merge_labels(descriptions, federation.settings)
    if sample := federation.roster.select_sample(federation.site_names, federation.site_names):
        federation.broadcast(SET_SAMPLE, rows=sample[SAMPLE_SECTION])
    labeled = federation.aggregate(SET_LABELS, labels=labels.to_section())
    site_classes = ({*map(labels.resolve_class, item["labels"])} for item in descriptions.values())
    send_class_site_counts(federation, Counter(chain.from_iterable(site_classes)))
    has_attacks = any(labels.resolve_class(name) != labels.classes[0] for name in class_names)
    needs_parameters = has_attacks or _trains_without_attacks(federation, domain)

    agreement = LabelAgreement(federation, descriptions, labels, labeled["rows"])
    features = domain.fit_features(agreement)
    if any(description.get("sampled") for description in descriptions.values()):
        sampling = create_sampling_section(federation, labeled["rows"].sum(axis=0))
        sections = {**features.model_sections, SAMPLING_SECTION_NAME: sampling}
        features = features._replace(model_sections=sections)
    encoder: Encoder = (
        domain.create_encoder(agreement, features) if needs_parameters else IdentityEncoder()
    )
    federation.broadcast(SET_ENCODER, encoder=serialize_encoder(encoder))
    model_file = ModelFile(
        features.schema, labels, encoder, parameters=Section({"architecture": "none"})
    )
    spec_sections = federation.model.create_spec_sections(
        federation.settings, features.schema, features.distributions
    )
    model_file = model_file.with_sections(**features.model_sections, **spec_sections)
    if labels.has_normal_class:
        quantiles = _measure_normal_quantiles(federation, features.distributions)
        model_file = model_file.with_sections(normal_quantiles=quantiles)

    site_row_counts, example_counts = _count_rows(federation)
    input_moments = {}
    if isinstance(encoder, PiecewiseLinearEncoder):
        input_moments = federation.protections.estimate_input_moments(federation, encoder.width)
    spec = ModelSpec(model_file, example_counts, input_moments)
    federation.broadcast(SET_SPEC, **spec.to_sections())
    return Preparation(
        replace(spec, model_file=domain.complete_model(agreement, features, model_file)),
        needs_parameters,
        site_row_counts=site_row_counts,
        site_epochs={name: description["epochs"] for name, description in descriptions.items()},
        unlabeled_row_count=int(labeled["unlabelled"][0]),
        outlier_count=features.outlier_count,
        excluded_columns=features.excluded_columns,
        leaking_columns=features.find_leaking_columns(),
        audit=features.audit,
        flagged_sites=dict(federation.reported_counts.flagged_sites),
    )


def serialize_preparation(preparation: Preparation, domain_name: str) -> Sections:
    metadata = {
        "needs_network": preparation.needs_parameters,
        # A list, because JSON keys are stored sorted and the order decides the sampling.
        "site_rows": list(preparation.site_row_counts),
        "site_epochs": preparation.site_epochs,
        "unlabelled_rows": preparation.unlabeled_row_count,
        "suspect_rows": preparation.outlier_count,
        "left_out": preparation.excluded_columns,
        "deciding": preparation.leaking_columns,
        "audit": preparation.audit,
        "standing_out": preparation.flagged_sites,
    }
    return _add_prefix(_SPEC_PREFIX, preparation.spec.to_sections()) | {
        "preparation": Section(metadata, dict(preparation.site_row_counts)),
        "data": Section({"domain": domain_name}),
    }


def get_saved_domain_name(saved: Sections) -> str:
    return str(saved["data"].metadata["domain"])


def restore_preparation(saved: Sections) -> Preparation:
    metadata, row_counts = saved["preparation"].metadata, saved["preparation"].arrays
    return Preparation(
        ModelSpec.from_sections(**select_by_prefix(_SPEC_PREFIX, saved)),
        needs_parameters=metadata["needs_network"],
        site_row_counts={name: row_counts[name] for name in metadata["site_rows"]},
        site_epochs=metadata["site_epochs"],
        unlabeled_row_count=metadata["unlabelled_rows"],
        outlier_count=metadata["suspect_rows"],
        excluded_columns=metadata["left_out"],
        leaking_columns=metadata["deciding"],
        audit=metadata["audit"],
        flagged_sites=metadata["standing_out"],
    )


def serialize_result(model_file: ModelFile, metrics: Metrics) -> Sections:
    return _add_prefix(_MODEL_PREFIX, model_file.to_sections()) | {
        "result": Section({"json": json.dumps(metrics)})
    }


def restore_result(saved: Sections) -> tuple[ModelFile, Metrics]:
    model_file = ModelFile.from_sections(select_by_prefix(_MODEL_PREFIX, saved))
    return model_file, json.loads(saved["result"].metadata["json"])


def _count_rows(federation: Federation) -> tuple[dict[str, Array], Array]:
    """Return each site's row counts, and the weighted sum of the training examples by class."""
    replies = federation.broadcast(COUNT_ROWS)
    multipliers = federation.reported_counts.get_multipliers(Split.TRAIN)
    total = sum_sections(scale_summary(reply, multipliers[name]) for name, reply in replies.items())
    if federation.protections.withholds_summaries:  # Each site has the pooled class proportions.
        if any(multipliers[name] > 1 for name in replies):
            total = federation.aggregate(COUNT_EXAMPLES)
        if federation.settings.create_strategy().requires_individual_updates:
            for name in list(replies):  # FedMA weights each class by site.
                replies.update(federation.send(COUNT_ROWS, {}, [name]))
    return {name: reply.arrays["rows"] for name, reply in replies.items()}, total["examples"]


def _trains_without_attacks(federation: Federation, domain: DomainTraining) -> bool:
    """Return True if the model has parameters to learn by gradients from normal rows alone."""
    if not (anomaly_detector := domain.get_anomaly_detector(federation)):
        raise InputError(
            f"--model {federation.settings.model} learns only from labeled attacks, and the data "
            "has none. Add some with --labels, or use the default model.",
            ErrorCode.INVALID_LABELS,
        )
    return anomaly_detector == AnomalyDetectorType.AUTOENCODER


def _measure_normal_quantiles(
    federation: Federation, distributions: NumericDistributions
) -> Section:
    total = statistics.aggregate_histograms(federation, distributions.origins, normal_only=True)
    normal = NumericDistributions.from_counts(total, distributions.origins)
    quantiles = normal.compute_quantiles(QUANTILE_LEVELS)
    return Section({"levels": list(QUANTILE_LEVELS)}, {"numbers": quantiles.astype(np.float32)})


def _add_prefix(prefix: str, sections: Sections) -> Sections:
    return {prefix + name: section for name, section in sections.items()}
