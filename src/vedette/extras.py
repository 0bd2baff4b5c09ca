"""Imports of optional dependencies, with errors that name the missing extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from vedette.errors import MissingExtraError

_EXTRA_BY_PACKAGE = {
    **dict.fromkeys(("torch", "lightgbm", "onnx", "pydantic", "tomli_w", "jinja2"), "train"),
    **dict.fromkeys(("cryptography", "imblearn", "opacus", "scipy", "sklearn"), "train"),
    **dict.fromkeys(("huggingface_hub", "matplotlib", "threadpoolctl", "timm"), "train"),
    **dict.fromkeys(("PIL", "affine", "rasterio"), "imagery"),
    **dict.fromkeys(("cronsim", "nvflare"), "federate"),
}
_TRAFFIC_PACKAGES = (
    *("cronsim", "cryptography", "jinja2", "matplotlib", "nvflare", "pydantic", "tomli_w"),
)
"""The packages of the federate-traffic extra."""


@contextmanager
def translate_import_errors() -> Iterator[None]:
    """Convert a failed import of an optional dependency to a `MissingExtraError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        package_name = (error.name or "").partition(".")[0]
        if (extra := _EXTRA_BY_PACKAGE.get(package_name)) is None:
            raise
        message = (
            f"This needs the {extra} extra. Reinstall with it and your other extras, from the same "
            f'git URL or wheel: uv tool install --python 3.14 "vedette[{extra}] @ SOURCE". In a '
            "Python environment, pass that requirement to uv add or pip install."
        )
        if package_name in _TRAFFIC_PACKAGES:
            message += " For flow logs, federate-traffic suffices, and installs no PyTorch."
        raise MissingExtraError(message) from error


def import_optional_module(module_name: str) -> ModuleType:
    """Import a module that may depend on an extra."""
    with translate_import_errors():
        return import_module(module_name)
