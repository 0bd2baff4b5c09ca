"""The `sampling` section of a model trained on a sample with extra rows of rare classes."""

from vedette.errors import CorruptFileError
from vedette.features.schema import Schema
from vedette.section import Array
from vedette.storage.model_file import ModelFile
from vedette.storage.validation import MAX_COUNT, SectionValidator

SAMPLING_SECTION_NAME = "sampling"
SAMPLING_COUNT_NAMES = ("omitted_rows", "omitted_unlabeled_rows", "unused_test_rows")


def get_logit_offsets(model_file: ModelFile) -> Array | None:
    """Return what restores the input's class priors when it is added to the logits."""
    section = model_file.extra_sections.get(SAMPLING_SECTION_NAME)
    if not (section and model_file.parameters.arrays):
        return None
    offsets, class_count = section.arrays["logit_offsets"], len(model_file.labels.classes)
    if offsets.shape != (class_count,):
        raise CorruptFileError(
            f"The model's logit_offsets have shape {offsets.shape}, but it has {class_count} "
            "classes. Retrain the model."
        )
    return offsets


def validate_sampling_section(validator: SectionValidator, schema: Schema) -> None:
    for name in SAMPLING_COUNT_NAMES:
        validator.require_integer(name, 0, MAX_COUNT)
    validator.require_array("logit_offsets", "float32", None)
