"""The result of a training run, and its output directory."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vedette.api.model import Model, StrPath
from vedette.api.output_types import CALIBRATE_OUTPUT
from vedette.config.settings import Settings
from vedette.errors import ErrorCode, InputError
from vedette.io.files import check_directory_writable, write_atomically
from vedette.progress import logger
from vedette.scoring.gain import SiteGain
from vedette.scoring.metrics import Metrics
from vedette.storage.model_file import ModelFile

MODEL_FILENAME = "model.vedette"
CONFIG_FILENAME = "config.toml"
METRICS_FILENAME = "metrics.json"
REPORT_FILENAME = "report.html"
SITES_DIRECTORY = "sites"
CHECKPOINT_DIRECTORY = "checkpoint"
_UNSAFE_FILENAME_CHARACTER = re.compile(r"[^\w .+@=-]|^[ .-]")
_MAX_STEM_LENGTH = 50


@dataclass(frozen=True)
class Run:
    """The models, metrics and settings of a finished run."""

    model: Model
    """The global model."""
    personalized_model_files: Mapping[str, ModelFile]
    """By site name. Empty after a networked run, whose sites keep their models."""
    metrics: Metrics
    settings: Settings
    site_gains: Mapping[str, SiteGain] = field(default_factory=dict)
    """What each simulated site measured, including what its protections keep from `metrics`."""

    def __repr__(self) -> str:  # The default would print every weight.
        return f"<Run of {self.settings.model} under {self.settings.strategy}>"

    @cached_property
    def sites(self) -> dict[str, Model]:
        """Each site's personalized model."""
        return {
            name: Model(model_file) for name, model_file in self.personalized_model_files.items()
        }

    def report(self) -> bytes:
        """Render the content of `report.html`."""
        # Slow to import, and `join` does not need it.
        from vedette.report.training import render_training_report

        is_networked = not self.personalized_model_files
        return render_training_report(
            self.metrics, self.settings, self.model.model_file, is_networked
        )

    def save(self, folder: StrPath) -> None:
        """Write the run into the new or empty directory `folder`."""
        self.write_outputs(prepare_output_directory(folder, resume=False))

    def write_outputs(self, output_directory: Path) -> None:
        """Write the run into a directory that `prepare_output_directory` returned."""
        for site_name, stem in create_file_stems(self.personalized_model_files).items():
            path = output_directory / SITES_DIRECTORY / f"{stem}.vedette"
            _save_unless_calibrated(self.personalized_model_files[site_name], path)
        write_config(output_directory, self.settings)
        write_json(output_directory / METRICS_FILENAME, self.metrics)
        try:
            write_atomically(output_directory / REPORT_FILENAME, self.report())
            self._write_site_reports(output_directory / SITES_DIRECTORY)
        finally:
            # Written last, because it marks a finished run, and even if rendering fails.
            _save_unless_calibrated(self.model.model_file, output_directory / MODEL_FILENAME)

    def _write_site_reports(self, sites_directory: Path) -> None:
        """Write each simulated site's report, unless `--sites` made the sites by partitioning."""
        from vedette.report.site import render_site_report

        if self.settings.sites or len(self.personalized_model_files) < 2:
            return
        for name, stem in create_file_stems(self.personalized_model_files).items():
            model_file, gain = self.personalized_model_files[name], self.site_gains.get(name)
            report = render_site_report(name, model_file, gain, disclosures=None)
            write_atomically(sites_directory / f"{stem}.html", report)


def _save_unless_calibrated(model_file: ModelFile, path: Path) -> None:
    """A finished run can be resumed after `calibrate` has replaced one of its models."""
    if path.is_file() and CALIBRATE_OUTPUT.matches(path):
        logger.warning(f"Kept {path}, which `vedette calibrate` wrote.")
    else:
        model_file.save(path)


def prepare_output_directory(directory: StrPath, resume: bool) -> Path:
    """Return `directory` if it is writable and empty or, with `resume`, contains a run."""
    path = Path(directory).expanduser()
    if path.exists() and not path.is_dir():
        raise InputError(
            f"Output directory '{path}' is a file. Set a different --output.",
            ErrorCode.OUTPUT_EXISTS,
        )
    check_directory_writable(path, path)
    # A killed process may leave a hidden temporary file.
    filenames = {entry.name for entry in path.glob("[!.]*")}
    if not filenames:
        return path
    has_checkpoint = CHECKPOINT_DIRECTORY in filenames
    if not resume:
        remedy = "Pass --resume to continue from its checkpoint" if has_checkpoint else "Remove it"
        raise InputError(
            f"Output directory '{path}' is not empty. {remedy}, or set a different --output.",
            ErrorCode.OUTPUT_EXISTS,
        )
    if not (has_checkpoint or {CONFIG_FILENAME, METRICS_FILENAME} <= filenames):
        raise InputError(
            f"Output directory '{path}' has files but no checkpoint to resume. Set a different "
            "--output.",
            ErrorCode.OUTPUT_EXISTS,
        )
    return path


def write_config(output_directory: Path, settings: Settings) -> None:
    write_atomically(output_directory / CONFIG_FILENAME, settings.to_toml().encode())


def write_json(path: Path, metrics: Metrics) -> None:
    write_atomically(path, (json.dumps(metrics, indent=2, allow_nan=False) + "\n").encode())


def create_file_stems(site_names: Iterable[str]) -> dict[str, str]:
    """Map each site name to a safe file stem that is unique on a case-insensitive file system."""
    stems: dict[str, str] = {}
    used_stems = set()
    for site_name in site_names:
        base_stem = _UNSAFE_FILENAME_CHARACTER.sub("_", site_name)[:_MAX_STEM_LENGTH]
        stem = base_stem
        suffix = 1
        while stem.casefold() in used_stems:
            suffix += 1
            stem = f"{base_stem}-{suffix}"
        used_stems.add(stem.casefold())
        stems[site_name] = stem
    return stems
