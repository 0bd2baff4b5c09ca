"""Slow initialization, which the fork server runs once for all processes."""

import gc
import os

from numba.core.registry import cpu_target

from vedette.federation.protections.privacy.budget import PrivacyBudget
from vedette.report.page import _get_environment
from vedette.traffic.names import get_registered_domain

cpu_target.target_context.refresh()
PrivacyBudget(epsilon=8, delta=1e-6, round_count=1, validation_count=1)
get_registered_domain("example.com")
for template_name in _get_environment().list_templates(["html"]):
    _get_environment().get_template(template_name)
gc.freeze()  # A collection in a forked process would otherwise copy every page with an object.
os.fsync = os.fstat  # Written data survives a killed process, and no test cuts the power.
