"""The trained `Model`: loading, scoring, evaluation, calibration and export."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from vedette.api.output_types import EXPORT_OUTPUT, mark_model_origin, select_saved_model_output
from vedette.errors import ErrorCode, InputError
from vedette.extras import translate_import_errors
from vedette.features.schema import normalize_value
from vedette.features.site_column import factorize_site_column, group_rows_by_site
from vedette.imagery.domain import iter_embeddings, require_image_detector
from vedette.io.files import check_output, write_atomically
from vedette.io.tables.table import DataSource, derive_site_names
from vedette.progress import format_names, logger
from vedette.scoring.calibration import Calibration
from vedette.scoring.domain import find_model_domain
from vedette.scoring.explanation import REASONS_COLUMN
from vedette.scoring.metrics import (
    ConfusionCounts,
    Metrics,
    compute_cross_site_metrics,
    compute_detailed_metrics,
)
from vedette.scoring.probabilities import PROBABILITY_SECTION_NAME
from vedette.scoring.sources import (
    OptionalColumns,
    ScoringSource,
    append_copied_columns,
    create_probability_columns,
)
from vedette.storage.model_file import ModelFile
from vedette.threads import resolve_thread_count

DataSources = DataSource | Sequence[DataSource] | Mapping[str, DataSource]
StrPath = str | os.PathLike[str]
DEFAULT_MODEL = "default"
"""In place of a path, it selects only the built-in traffic detectors."""


class Model:
    """A trained model. `vedette.load` and `Run.model` return one."""

    def __init__(self, model_file: ModelFile, path: Path | None = None) -> None:
        self.model_file = model_file
        self._path = path
        self._domain = find_model_domain(model_file)
        self._detector = self._domain.create_detector(model_file)

    def __repr__(self) -> str:
        return (
            f"<Model of {self.model_file.labels.label_column!r}: {len(self.classes)} classes, "
            f"{len(self.columns)} columns>"
        )

    @property
    def classes(self) -> list[str]:
        """The class names. The normal class, if there is one, comes first."""
        return list(self.model_file.labels.classes)

    @property
    def columns(self) -> list[str]:
        """The columns that scoring requires, in any order. Other columns are ignored."""
        return self.model_file.schema.columns

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write a `.vedette` file.

        Without `force`, a calibrated model replaces only a calibrated one, and a trained model
        only a trained one that `save` wrote.
        """
        output_path = Path(path).expanduser()
        model_file, output_type = select_saved_model_output(self.model_file)
        check_output(output_path, output_type, force=force)
        model_file.save(output_path)

    def export(self, path: StrPath, *, force: bool = False) -> None:
        """Write an ONNX graph from the raw columns to the columns of `predict`.

        Replacing a file that is not an earlier export requires `force`.
        """
        if limitation := self._domain.export_limitation:
            raise InputError(limitation, ErrorCode.UNSUPPORTED_MODEL)
        output_path = Path(path).expanduser()
        check_output(output_path, EXPORT_OUTPUT, [self._path], force=force)
        with translate_import_errors():
            from vedette.models.export.pipeline import build_onnx_model

            onnx_model = build_onnx_model(self.model_file)
        write_atomically(output_path, onnx_model.SerializeToString())

    def predict(
        self,
        data: DataSources,
        threads: int = 1,
        *,
        probabilities: bool = False,
        explain: bool = False,
        passthrough: str | Sequence[str] = (),
    ) -> pl.DataFrame:
        """Return a `prediction` for each row of `data`, and a detector's `score`, `alert`, `novel`.

        Images yield `path`, `prediction` and `novel`. `threads=0` uses every core.
        `probabilities` adds `probability_CLASS` for each class, `explain` adds `reasons`, and
        `passthrough` names input columns to copy.
        """
        batches = self.predict_batches(
            data, threads, probabilities=probabilities, explain=explain, passthrough=passthrough
        )
        return pl.concat(batches)

    def predict_batches(
        self,
        data: DataSources,
        threads: int = 1,
        *,
        probabilities: bool = False,
        explain: bool = False,
        passthrough: str | Sequence[str] = (),
    ) -> Iterator[pl.DataFrame]:
        """Yield the result of `predict` in batches, for data larger than memory."""
        sources = [self._open_source(source) for source in to_source_list(data)]
        optional = OptionalColumns(probabilities, explain, parse_column_names(passthrough))
        thread_count = resolve_thread_count(threads)
        is_empty = True
        for source in sources:
            for predictions in source.iter_predictions(optional, thread_count):
                is_empty = False
                if optional.passthrough and len(sources) > 1:  # Their dtypes may differ.
                    predictions = predictions.cast(dict.fromkeys(optional.passthrough, pl.String))
                yield predictions
        if is_empty:
            yield self._create_empty_predictions(optional)
        if probabilities and PROBABILITY_SECTION_NAME not in self.model_file.extra_sections:
            logger.warning(
                "The probabilities are not calibrated: the model was trained with differential "
                "privacy, on too few rows, or by an earlier release."
            )

    def evaluate(
        self,
        data: DataSources,
        site_column: str | None = None,
        label: str | None = None,
        threads: int = 1,
    ) -> Metrics:
        """Return metrics in percent, also by site if there are several sources or a `site_column`.

        `label` names the label column, if it differs from the model's.
        """
        sources = to_source_list(data)
        site_names = list(data) if isinstance(data, Mapping) else derive_site_names(sources)
        counts_by_site = _count_confusion_by_site(
            zip(site_names, map(self._open_source, sources), strict=True),
            site_column,
            label,
            resolve_thread_count(threads),
        )
        if len(counts_by_site) > 1 or site_column:
            return compute_cross_site_metrics(counts_by_site)
        return compute_detailed_metrics(*counts_by_site.values())

    def map(
        self,
        scene: StrPath,
        output: StrPath,
        *,
        since: StrPath | None = None,
        tile: int | None = None,
        stride: int | None = None,
        bands: str | Sequence[int] | None = None,
        white: float | None = None,
        unknown: bool = True,
        threads: int = 0,
        force: bool = False,
    ) -> Metrics:
        """Write a scene's land-cover map, as `vedette map` does, and return each class's area.

        Replacing a file that is not part of an earlier map requires `force`.
        """
        with translate_import_errors():
            from vedette.imagery.maps.outputs import check_map_outputs, get_map_output_paths
            from vedette.imagery.maps.pipeline import map_scene
        scene_path = Path(scene).expanduser()
        previous_map = None if since is None else Path(since).expanduser()
        paths = get_map_output_paths(Path(output).expanduser(), with_change=since is not None)
        check_map_outputs(paths, [scene_path, previous_map, self._path], force)
        return map_scene(
            require_image_detector(self._detector),
            scene_path,
            paths,
            previous_map,
            tile,
            stride,
            bands,
            white,
            unknown,
            resolve_thread_count(threads),
        )

    def embeddings(self, images: DataSource, threads: int = 1) -> Iterator[pl.DataFrame]:
        """Yield an image model's backbone embeddings of the readable `images`, in batches."""
        return iter_embeddings(self._detector, images, resolve_thread_count(threads))

    def _create_empty_predictions(self, optional: OptionalColumns) -> pl.DataFrame:
        detector, logits = self._detector, np.zeros((0, len(self.classes)), np.float32)
        frame = detector.to_frame(detector.classify_batch(logits, logits[:, 0]))
        if optional.probabilities:
            frame = frame.hstack(create_probability_columns(detector, logits))
        if optional.explain:
            frame = frame.hstack([pl.Series(REASONS_COLUMN, dtype=pl.String)])
        copies = [pl.Series(name, dtype=pl.String) for name in optional.passthrough]
        return append_copied_columns(frame, copies)

    def _open_source(self, source: DataSource) -> ScoringSource:
        return self._domain.open_source(self._detector, source)


def load(path: StrPath) -> Model:
    """Load a `.vedette` file."""
    model_path = Path(path).expanduser()
    return Model(ModelFile.load(model_path), model_path.absolute())


def calibrate(
    model: Model,
    data: DataSources,
    false_alarm_rate: float | None = None,
    *,
    label: str | None = None,
    alerts_per_day: float | None = None,
    home_net: str | Sequence[str] = (),
    labels: StrPath | None = None,
    held_out: bool = False,
) -> Model:
    """Return `model` with thresholds for one site's `data`. Omitted options keep their values.

    Rows labeled as attacks are excluded, as are unlabeled rows that score as attacks. `label` names
    a table's label column, if it differs from the model's. `held_out` declares that the model was
    trained on no row of `data`.
    """
    model_file = model.model_file
    if not model_file.labels.has_normal_class:
        raise InputError(
            "The model has no normal class, so it has no threshold to calibrate.",
            ErrorCode.UNSUPPORTED_MODEL,
        )
    if false_alarm_rate is None:
        calibration = Calibration.from_section(model_file.extra_sections["calibration"])
        false_alarm_rate = calibration.false_alarm_rate
    if not 0 < false_alarm_rate < 1:
        raise InputError(
            f"--false-alarm-rate must be between 0 and 1, but is {false_alarm_rate}.",
            ErrorCode.INVALID_OPTION,
        )
    if alerts_per_day is not None and not 0 < alerts_per_day < math.inf:
        raise InputError(
            f"--alerts-per-day must be finite and above 0, but is {alerts_per_day}.",
            ErrorCode.INVALID_OPTION,
        )
    options = {
        "label": label,
        "alerts_per_day": alerts_per_day,
        "home_net": home_net,
        "labels": labels,
        "held_out": held_out,
    }
    provided_options = {name: value for name, value in options.items() if value}
    domain = find_model_domain(model_file)
    detector = domain.create_detector(model_file)
    sources = to_source_list(data)
    calibrated = domain.calibrate_model(detector, sources, false_alarm_rate, provided_options)
    return Model(mark_model_origin(calibrated, "calibrate"))


def to_source_list(data: DataSources) -> list[DataSource]:
    """Normalize one source, or a list, tuple or dict of sources, to a list."""
    if isinstance(data, Mapping):
        return list(data.values())
    return list(data) if isinstance(data, list | tuple) else [data]  # type: ignore[list-item]


def to_training_data(data: DataSources | None) -> list[DataSource] | Mapping[str, DataSource]:
    """Return a list of sources, or a dict of them whose keys are valid site names."""
    if not isinstance(data, Mapping):
        return [] if data is None else to_source_list(data)
    # Site names become file names, and some file systems are case-insensitive.
    unique_names = {str(name).strip().casefold() for name in data} - {""}
    if len(unique_names) < len(data):
        raise InputError(
            f"The keys of data name the sites, so they must be non-empty and differ in more than "
            f"letter case, but they are {format_names(list(map(str, data)))}.",
            ErrorCode.INVALID_OPTION,
        )
    return {str(name): source for name, source in data.items()}


def parse_column_names(names: str | Sequence[str]) -> list[str]:
    """Return the distinct names in a sequence, or in a comma-separated string."""
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",") if name.strip()]
    return list(dict.fromkeys(names))


def _count_confusion_by_site(
    named_sources: Iterable[tuple[str, ScoringSource]],
    site_column: str | None,
    label: str | None,
    thread_count: int,
) -> dict[str, ConfusionCounts]:
    """Treat each source as a site, unless `site_column` names each row's site."""
    counts_by_site: dict[str, ConfusionCounts] = {}
    canonical_names: dict[str, str] = {}
    for source_name, source in named_sources:
        label_schema = source.detector.model_file.labels
        extra_columns = [label or source.get_label_column(), *filter(None, [site_column])]
        for decisions, columns in source.score_batches(extra_columns, thread_count):
            true_codes, true_classes = label_schema.encode(columns[0])
            if site_column:
                raw_names, site_indices = factorize_site_column(columns[1])
                site_names = [
                    canonical_names.setdefault(normalize_value(name), name) for name in raw_names
                ]
            else:
                site_names = [source_name]
                site_indices = np.zeros_like(true_codes)
            row_groups = group_rows_by_site(site_indices, len(site_names))
            for site_name, row_indices in zip(site_names, row_groups, strict=True):
                counts = ConfusionCounts.from_decisions(
                    true_codes[row_indices],
                    true_classes,
                    decisions.take_rows(row_indices),
                    len(label_schema.classes),
                )
                if site_name in counts_by_site:
                    counts = counts_by_site[site_name] + counts
                counts_by_site[site_name] = counts
    if not any(counts.row_count for counts in counts_by_site.values()):
        raise InputError(
            "No row has a label to evaluate against. Use predict to score unlabeled rows.",
            ErrorCode.INVALID_LABELS,
        )
    return dict(sorted(counts_by_site.items()))
