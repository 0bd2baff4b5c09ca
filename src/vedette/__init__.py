"""Train one detector across sites that keep their data, and score it at line rate."""

from typing import TYPE_CHECKING

from vedette.errors import DivergedError as DivergedError
from vedette.errors import InputError as InputError
from vedette.errors import VedetteError as VedetteError
from vedette.extras import import_optional_module

# Names are imported on first use, so that scoring does not load PyTorch and `--help` stays fast.
# Type checkers need real imports, so the list appears twice until `lazy import` (Python 3.15).
if TYPE_CHECKING:
    from vedette.api.cycle_history import get_status as get_status
    from vedette.api.cycle_history import roll_back as roll_back
    from vedette.api.cycle_history import unpin_model as unpin_model
    from vedette.api.enrollment import enroll as enroll
    from vedette.api.enrollment import enrolled as enrolled
    from vedette.api.enrollment import remove_sites as remove_sites
    from vedette.api.enrollment import request_invite as request_invite
    from vedette.api.hunt import hunt as hunt
    from vedette.api.inspection import inspect as inspect
    from vedette.api.model import Model as Model
    from vedette.api.model import calibrate as calibrate
    from vedette.api.model import load as load
    from vedette.api.network import join as join
    from vedette.api.network import rehearse as rehearse
    from vedette.api.network import serve as serve
    from vedette.api.run import Run as Run
    from vedette.api.standing import join_cycles as join_cycles
    from vedette.api.standing import serve_cycles as serve_cycles
    from vedette.api.training import train as train
    from vedette.api.triage import get_incident as get_incident
    from vedette.api.triage import list_incidents as list_incidents
    from vedette.api.triage import list_sensors as list_sensors
    from vedette.api.triage import list_suppressions as list_suppressions
    from vedette.api.triage import record_verdict as record_verdict
    from vedette.api.triage import undo_verdict as undo_verdict
    from vedette.api.watch import watch as watch
    from vedette.experiments.comparison import compare as compare
    from vedette.experiments.recipes.registry import reproduce as reproduce
else:
    _EXPORTS_BY_MODULE = {
        "vedette.api.cycle_history": ("get_status", "roll_back", "unpin_model"),
        "vedette.api.enrollment": ("enroll", "enrolled", "remove_sites", "request_invite"),
        "vedette.api.hunt": ("hunt",),
        "vedette.api.inspection": ("inspect",),
        "vedette.api.model": ("Model", "calibrate", "load"),
        "vedette.api.network": ("join", "rehearse", "serve"),
        "vedette.api.run": ("Run",),
        "vedette.api.standing": ("join_cycles", "serve_cycles"),
        "vedette.api.training": ("train",),
        "vedette.api.triage": (
            *("get_incident", "list_incidents", "list_sensors", "list_suppressions"),
            *("record_verdict", "undo_verdict"),
        ),
        "vedette.api.watch": ("watch",),
        "vedette.experiments.comparison": ("compare",),
        "vedette.experiments.recipes.registry": ("reproduce",),
    }
    __all__ = ["DivergedError", "InputError", "VedetteError"]
    __all__ += [name for names in _EXPORTS_BY_MODULE.values() for name in names]

    def __getattr__(name):
        if name in ("plugins", "sklearn"):
            return import_optional_module(f"vedette.{name}")
        for module_name, names in _EXPORTS_BY_MODULE.items():
            if name in names:
                return getattr(import_optional_module(module_name), name)
        raise AttributeError(f"module 'vedette' has no attribute {name!r}")
