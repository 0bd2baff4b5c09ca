"""Vedette as a scikit-learn classifier, for a Pipeline or a GridSearchCV."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from vedette.api.model import Model, StrPath
from vedette.api.training import train
from vedette.errors import ErrorCode, InputError, VedetteError
from vedette.io.tables.formats import convert_pandas_series
from vedette.io.tables.table import open_table
from vedette.progress import suppress_progress
from vedette.scoring.detector import Detector
from vedette.scoring.probabilities import ProbabilityCalibration
from vedette.section import Array

_LABEL_COLUMN = "vedette target"
_DEFAULT_LABEL_COLUMN = "label"
_SITE_COLUMN = "vedette site"
_MAX_LISTED_LABELS = 12


class VedetteClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier with the parameters of `vedette.train`, where None selects the default.

    If `normal` is one of the labels, it is a detector: `predict` returns another label for about
    `false_alarm_rate` of normal rows. Otherwise, `predict` returns the most probable class.
    After `fit`, `metrics_` holds the run's notes and audit.
    """

    def __init__(
        self,
        model: str = "auto",
        strategy: str = "fair",
        rounds: int | None = None,
        sites: int | None = None,
        split: str | None = None,
        normal: Any = None,
        false_alarm_rate: float | None = None,
        keep: Sequence[str] = (),
        options: dict[str, dict[str, Any]] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.model = model
        self.strategy = strategy
        self.rounds = rounds
        self.sites = sites
        self.split = split
        self.normal = normal
        self.false_alarm_rate = false_alarm_rate
        self.keep = keep
        self.options = options
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def fit(self, X: Any, y: Any, site: Any = None) -> Self:  # noqa: N803
        """Train on `X` and `y`. If `site` names each row's site, train across those sites."""
        frame = self._convert_features(X, reset=True)
        if y is None:
            raise InputError(
                "VedetteClassifier requires y to be passed, but the target y is None.",
                ErrorCode.INVALID_LABELS,
            )
        target_name = getattr(y, "name", None)
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_consistent_length(frame, y, site)
        check_classification_targets(y)
        self.classes_, class_codes = np.unique(y, return_inverse=True)
        # Without the index, Vedette would merge "DoS" and "dos", and read "NA" as missing.
        class_names = [f"{index}: {label}" for index, label in enumerate(self.classes_)]
        extra_columns = [pl.Series(_LABEL_COLUMN, class_names).gather(class_codes)]
        self._label_column = str(target_name or _DEFAULT_LABEL_COLUMN)
        user_names = dict(zip(class_names, map(str, self.classes_), strict=True))
        user_names |= {_LABEL_COLUMN: self._label_column, _SITE_COLUMN: "site"}
        if site is not None:
            sites, site_codes = np.unique(site, return_inverse=True)
            site_names = [f"vedette-site-{index}" for index in range(len(sites))]
            extra_columns.append(pl.Series(_SITE_COLUMN, site_names).gather(site_codes))
            user_names |= zip(site_names, map(str, sites), strict=True)
        # An array's columns are already selected, whereas a frame's may include identifiers.
        keep = self.keep if hasattr(self, "feature_names_in_") else frame.columns
        options = self.get_params() | {"keep": keep, "normal": self._find_normal_name(class_names)}
        seed = options.pop("random_state")
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        options |= {"label": _LABEL_COLUMN, "site_column": None if site is None else _SITE_COLUMN}
        try:
            with suppress_progress():
                rows = frame.hstack(extra_columns)
                run = train(rows, seed=seed, test_share=0, adapt=False, **options)
        except VedetteError as error:
            error.args = (_restore_names(str(error), user_names),)
            raise
        self.metrics_ = _restore_names(run.metrics, user_names)
        self._model_file = run.model.model_file
        # For each of the model's classes, its index in `classes_`.
        self._class_indices = np.array([int(name.partition(":")[0]) for name in run.model.classes])
        return self

    def predict(self, X: Any) -> Array:  # noqa: N803
        """Return each row's label. With `normal`, the detector's threshold applies."""
        detector, outputs = self._compute_outputs(X)
        predictions = detector.classify_batch(*outputs).prediction
        return np.asarray(self.classes_[self._class_indices[predictions]])

    def predict_proba(self, X: Any) -> Array:  # noqa: N803
        """Return calibrated probabilities, which ignore any threshold and anomaly score."""
        _, (logits, _) = self._compute_outputs(X)
        calibration = ProbabilityCalibration.from_model_file(self._model_file)
        return calibration.compute_probabilities(logits)[:, np.argsort(self._class_indices)]

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write a `.vedette` file, whose classes are the labels as strings.

        Its label column has the name of `y`, or else `label`. An array's columns are `x0`, `x1`...
        """
        check_is_fitted(self, "metrics_")
        classes = tuple(map(str, self.classes_[self._class_indices]))
        labels = replace(self._model_file.labels, label_column=self._label_column, classes=classes)
        Model(replace(self._model_file, labels=labels)).save(path, force=force)

    def _find_normal_name(self, class_names: list[str]) -> str | None:
        """Return the entry of `class_names` for the label `self.normal`, if that is set."""
        if self.normal is None:
            return None
        labels: list[Any] = self.classes_.tolist()
        if self.normal not in labels:
            raise InputError(
                f"normal={self.normal!r} is not one of the labels, {labels[:_MAX_LISTED_LABELS]}.",
                ErrorCode.INVALID_LABELS,
            )
        return class_names[labels.index(self.normal)]

    def _compute_outputs(self, features: Any) -> tuple[Detector, tuple[Array, Array]]:
        """Return the fitted detector, with its logits and anomaly scores for `features`."""
        check_is_fitted(self, "metrics_")
        detector = Detector(self._model_file)
        schema = self._model_file.schema
        frame = self._convert_features(features, reset=False)
        # The reader skips rows whose values are all missing. A constant column prevents that.
        table = open_table(frame.with_columns(pl.lit(0).alias(_LABEL_COLUMN)), schema.columns)
        batches = table.iter_batches(schema.numeric_columns, list(schema.vocabularies))
        return detector, detector.compute_outputs(schema.convert_frame(pl.concat(batches)))

    def _convert_features(self, features: Any, reset: bool) -> pl.DataFrame:
        """Convert a frame or an array to a polars frame, with the column names of `fit`."""
        if isinstance(features, pl.DataFrame) and not features.is_empty():
            columns = features.get_columns()
        elif hasattr(features, "iloc") and features.ndim == 2 and features.size:
            columns = [convert_pandas_series(column) for _, column in features.items()]
        else:
            array = check_array(features, dtype=None, ensure_all_finite=False, estimator=self)
            columns = list(map(_convert_array_column, array.T))
            if not hasattr(features, "columns"):
                features = array
        validate_data(self, features, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", (f"x{index}" for index in range(len(columns))))
        return pl.DataFrame(dict(zip(names, columns, strict=True)))


def _restore_names(document: Any, user_names: Mapping[str, str]) -> Any:
    """Replace the internal names in a JSON `document`: whole strings, and those quoted in text."""
    quoted_names = {repr(internal): repr(name) for internal, name in user_names.items()}
    pattern = re.compile("|".join(map(re.escape, quoted_names)))

    def restore_value(value: Any) -> Any:
        match value:
            case str():
                return user_names.get(value, pattern.sub(lambda m: quoted_names[m[0]], value))
            case dict():
                return {restore_value(key): restore_value(item) for key, item in value.items()}
            case list() | tuple():
                return list(map(restore_value, value))
        return value

    return restore_value(document)


def _convert_array_column(values: Array) -> pl.Series:
    if values.dtype.kind in "biuf":
        return pl.Series(values.astype(float))
    return pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)
