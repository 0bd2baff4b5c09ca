"""The training state after the latest round, stored atomically in one file."""

from pathlib import Path
from typing import Any

from vedette.config.settings import PATH_OPTIONS, Settings, upgrade_settings
from vedette.errors import CorruptFileError, ErrorCode, InputError
from vedette.io.files import write_atomically
from vedette.progress import logger
from vedette.section import Section, Sections
from vedette.storage import container
from vedette.storage.container import read_manifest
from vedette.storage.migrations import (
    CONFIG_FORMAT_VERSION,
    get_original_defaults,
    get_original_settings,
)

_FILE_TYPE = "checkpoint"
_UNCOMPARED_SETTINGS = (*PATH_OPTIONS, "device")
"""Files may move, since the sites' fingerprints identify the rows."""


class Checkpoint:
    def __init__(self, directory: Path, settings: Settings) -> None:
        self._path = directory / "latest.safetensors"
        self.settings = settings = self._apply_original_defaults(settings)
        """The settings with which to run or resume."""
        self._specified_settings = _flatten_settings(
            {"options": {}} | settings.model_dump(exclude_defaults=True)
        )
        self.static_sections: Sections = {}
        """Saved beside each round's state."""

    @property
    def _resolved_settings(self) -> dict[str, Any]:
        """Not cached, because `serve` selects the default model only once the sites connect."""
        return _flatten_settings(self.settings.to_resolved_dict())

    def save(self, sections: Sections) -> None:
        settings = Section(self._resolved_settings | {"format": CONFIG_FORMAT_VERSION})
        all_sections = self.static_sections | sections | {"settings": settings}
        write_atomically(self._path, container.serialize_container(_FILE_TYPE, all_sections))

    def load(self) -> Sections | None:
        """Return the saved sections, or None if there is no readable checkpoint."""
        if not self._path.exists():
            return None
        try:
            sections = container.read_container(_FILE_TYPE, self._path)
        except CorruptFileError as error:
            logger.warning(f"Restarting from round 1, because the checkpoint is corrupt. {error}")
            return None
        stored = _unflatten_settings(sections.pop("settings").metadata)
        stored |= get_original_settings(stored)
        saved = _flatten_settings(upgrade_settings(stored, str(self._path)))
        # A setting that the checkpoint lacks is a difference only if it was specified.
        names = sorted(saved.keys() | self._specified_settings.keys())
        resolved = self._resolved_settings
        for name in names:
            if saved.get(name) != resolved.get(name):
                raise InputError(
                    f"Checkpoint {self._path} has other settings: {name} was {saved.get(name)!r} "
                    f"and is now {resolved.get(name)!r}. Resume with the same "
                    "settings, or set a different --output.",
                    ErrorCode.CHECKPOINT_MISMATCH,
                )
        return sections

    def _apply_original_defaults(self, settings: Settings) -> Settings:
        """Resume with the defaults that the run started with, unless they are overridden."""
        manifest = read_manifest(self._path) if self._path.is_file() else {}
        stored = _unflatten_settings(manifest.get("sections", {}).get("settings", {}))
        if "model" not in stored:
            return settings
        stored |= get_original_settings(stored)
        if "max_rows" in stored:
            settings = settings.with_defaults(max_rows=stored["max_rows"])
        if "model" not in settings.model_fields_set:
            settings = settings.model_copy(update={"model": stored["model"]})
        original_defaults = get_original_defaults(stored, settings.get_tuned_defaults())
        options = settings.options | {
            owner: defaults | settings.options.get(owner, {})
            for owner, defaults in original_defaults.items()
            if defaults
        }
        return settings.model_copy(update={"options": options})


def _flatten_settings(settings: dict[str, Any]) -> dict[str, Any]:
    flat = {name: value for name, value in settings.items() if name not in _UNCOMPARED_SETTINGS}
    for owner, options in flat.pop("options").items():
        flat |= {f"options.{owner}.{name}": value for name, value in options.items()}
    return flat


def _unflatten_settings(flat: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"options": {}}
    for key, value in flat.items():
        if key.startswith("options."):
            _, owner, name = key.split(".", 2)
            settings["options"].setdefault(owner, {})[name] = value
        else:
            settings[key] = value
    return settings
