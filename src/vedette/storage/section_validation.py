"""Validation of a model file's optional sections."""

from pkgutil import resolve_name

from vedette.features.schema import Schema
from vedette.storage.validation import FLOAT_DTYPES, MAX_COUNT, SectionValidator

_FALSE_ALARM_RATE_COUNT = 49
"""The length of `STORED_FALSE_ALARM_RATES`, which this layer cannot import."""

# Import paths, because each data domain validates its own sections.
SECTION_VALIDATORS = {
    "calibration": f"{__name__}:validate_calibration_section",
    "normal_quantiles": f"{__name__}:validate_normal_quantiles_section",
    "training": f"{__name__}:validate_training_section",
    "lineage": "vedette.storage.lineage:validate_lineage_section",
    "holdout": "vedette.scoring.holdout:validate_holdout_section",
    "sampling": "vedette.scoring.class_priors:validate_sampling_section",
    "background": "vedette.scoring.explanation:validate_background_section",
    "probabilities": "vedette.scoring.probabilities:validate_probability_section",
    "traffic": "vedette.traffic.validation:validate_traffic_section",
    "prevalence": "vedette.traffic.prevalence.table:validate_prevalence_section",
    "verdict_patterns": "vedette.traffic.ranking.votes:validate_votes_section",
    "pattern_ranker": "vedette.traffic.ranking.pattern_ranker:validate_ranker_section",
    "indicators": "vedette.traffic.ranking.indicators:validate_indicators_section",
    "adoption": "vedette.traffic.ranking.adoption:validate_adoption_section",
    "backbone": "vedette.imagery.validation:validate_backbone_section",
    "novelty": "vedette.imagery.validation:validate_novelty_section",
    "look": "vedette.imagery.validation:validate_look_section",
}


def validate_extra_section(validator: SectionValidator, schema: Schema) -> None:
    """Run the section's validator. An unknown section, from a later release, is ignored."""
    if import_path := SECTION_VALIDATORS.get(validator.name):
        resolve_name(import_path)(validator, schema)


def validate_calibration_section(validator: SectionValidator, schema: Schema) -> None:
    validator.require_number("threshold", 0, 1)
    validator.require_number("false_alarm_rate", 1e-300, 1)
    validator.require_integer("normal_rows", 0, MAX_COUNT)
    validator.require_array("normal_scores", FLOAT_DTYPES, _FALSE_ALARM_RATE_COUNT)
    fusion = validator.require_metadata("fusion", str)
    if fusion == "fisher":
        validator.require_number("departure_weight", 0)
        for name in ("odds_tail", "departure_tail"):
            tail = validator.require_array(name, FLOAT_DTYPES, 2, None)
            validator.require_condition(
                tail.size > 0 and (tail[1] >= 0).all(),
                name,
                "is empty or has a negative tail value",
            )
    elif fusion == "blend":
        validator.require_number("beta", 0, 1)
        validator.require_number("error_mean")
        validator.require_number("error_deviation", 1e-30)


def validate_normal_quantiles_section(validator: SectionValidator, schema: Schema) -> None:
    level_count = len(validator.require_metadata("levels", list))
    validator.require_array("numbers", FLOAT_DTYPES, len(schema.numeric_columns), level_count)


def validate_training_section(validator: SectionValidator, schema: Schema) -> None:
    for name in ("model", "strategy"):
        validator.require_metadata(name, str)
    for name in ("rows", "sites"):
        validator.require_integer(name, 0, MAX_COUNT)
    if "members" in validator.metadata:
        fractions = validator.require_metadata("members", dict).values()
        validator.require_condition([type(fraction) is float for fraction in fractions], "members")
