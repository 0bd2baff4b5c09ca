"""The on-disk machine code cache, across runs of a copy of the package.

Starting Numba is slow, so each scenario is a subpackage with one kernel, and a run calls them all.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vedette
from vedette.kernels.jit import list_instruction_paths

DIRECT_IMPORT = ("from .constant import NUMBER", "NUMBER")
# Each entry is a module's import statement, and the expression that reads NUMBER through it.
IMPORT_FORMS = {
    "relative": DIRECT_IMPORT,
    "relative_module": ("from . import constant", "constant.NUMBER"),
    "relative_parent": ("from ..{name}.constant import NUMBER", "NUMBER"),
    "reexported": ("from . import NUMBER", "NUMBER"),
    "second_in_statement": ("import os, vedette.{name}.constant as constant", "constant.NUMBER"),
    "continued_line": ("from vedette.{name} import \\\n    constant", "constant.NUMBER"),
    "after_semicolon": ("import os; from vedette.{name}.constant import NUMBER", "NUMBER"),
    "parent_package": ("import vedette.{name}.unused", "vedette.{name}.NUMBER"),
    "through_subroutine": ("from . import callee", "callee.get_constant()"),
    "with_cached_kernel": (
        "from .constant import NUMBER\nfrom ..unrelated_edit import caller",
        "NUMBER * caller.get_number()",
    ),
}
SCENARIOS = IMPORT_FORMS | {
    "unrelated_edit": DIRECT_IMPORT,
    "type_checking": ("from .guarded import NUMBER", "NUMBER"),
    "corrupt_cache": DIRECT_IMPORT,
    "became_package": DIRECT_IMPORT,
    "read_only": DIRECT_IMPORT,
}
CALLER = """
{statement}
from vedette.kernels.jit import kernel

@kernel
def get_number():
    return {expression}
"""
CALLEE = """
from .constant import NUMBER
from vedette.kernels.jit import subroutine

@subroutine
def get_constant():
    return NUMBER
"""
GUARDED = """
from typing import TYPE_CHECKING
from .constant import NUMBER
if TYPE_CHECKING:
    from . import unused
"""
PROGRAM = """
import importlib, json, sys
results = {}
for name in sys.argv[1:]:
    kernel = importlib.import_module(f"vedette.{name}.caller").get_number
    results[name] = [kernel(), "loaded" if kernel.stats.cache_hits else "compiled"]
print(json.dumps(results))
"""
EDIT_AFTER_IMPORT = """
import pathlib, vedette.late_edit.caller
pathlib.Path("vedette/late_edit/constant.py").write_text("NUMBER = 2")
"""
DISABLE_PARSER = "import ast, vedette.kernels.jit\nast.parse = None"


def create_scenario(package, name, statement, expression):
    reexports = name in ("reexported", "parent_package")
    sources = {
        "__init__": "from .constant import NUMBER" if reexports else "",
        "caller": CALLER.format(statement=statement, expression=expression).format(name=name),
        "callee": CALLEE,
        "guarded": GUARDED,
        "constant": "NUMBER = 1",
        "unused": "",
    }
    (package / name).mkdir()
    for module, source in sources.items():
        (package / name / f"{module}.py").write_text(source)


def run_kernels(package, names, prelude="", home="home", **variables):
    """Call the kernel of each scenario in one new process."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("NUMBA_", "VEDETTE_"))
    }
    environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(package.parent / home))
    command = [sys.executable, "-B", "-c", prelude + PROGRAM, *names]
    output = subprocess.check_output(command, cwd=package.parent, env=environment | variables)
    return json.loads(output)


def block_directory(path):
    """Permissions do not stop root, but a file at the directory's path does."""
    path.touch()


def edit_scenarios(package):
    for name in IMPORT_FORMS:
        (package / name / "constant.py").write_text("NUMBER = 2")
    for name in ("unrelated_edit", "type_checking"):
        (package / name / "unused.py").write_text("NUMBER = 3")
    for file in (package / "corrupt_cache").rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:-100])
    (package / "became_package/constant.py").unlink()
    (package / "became_package/constant").mkdir()
    (package / "became_package/constant/__init__.py").write_text("NUMBER = 2")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    directory = tmp_path_factory.mktemp("code_cache") / "vedette"
    source = Path(vedette.__file__).parent
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("__pycache__"))
    for name, import_form in (SCENARIOS | {"late_edit": DIRECT_IMPORT}).items():
        create_scenario(directory, name, *import_form)
    block_directory(directory / "read_only/__pycache__")
    block_directory(directory.parent / "blocked_home")
    return directory


@pytest.fixture(scope="module")
def runs(package):
    """The results of four consecutive runs."""
    all_names = [*SCENARIOS, "late_edit"]
    results = {"first": run_kernels(package, all_names, EDIT_AFTER_IMPORT)}
    results["portable"] = run_kernels(
        package, ["unrelated_edit", "read_only"], home="blocked_home", VEDETTE_ISA="portable"
    )
    results["unchanged"] = run_kernels(package, SCENARIOS, DISABLE_PARSER)
    edit_scenarios(package)
    results["edited"] = run_kernels(package, all_names)
    return results


def test_second_run_loads_every_kernel_without_parsing_source(runs):
    for name in SCENARIOS:
        assert runs["first"][name] == [1, "compiled"], name
        assert runs["unchanged"][name] == [1, "loaded"], name


@pytest.mark.parametrize("name", [*IMPORT_FORMS, "became_package"])
def test_changed_dependency_replaces_cached_code(package, runs, name):
    assert runs["edited"][name] == [2, "compiled"]
    assert len(list((package / name).rglob("*.nbc"))) == 1


@pytest.mark.parametrize("name", ["unrelated_edit", "type_checking"])
def test_change_outside_runtime_dependencies_retains_cached_code(runs, name):
    assert runs["edited"][name] == [1, "loaded"]


@pytest.mark.skipif(len(list_instruction_paths()) < 2, reason="this CPU has only the portable path")
def test_each_instruction_path_has_separate_cache_entry(runs):
    assert runs["portable"]["unrelated_edit"] == [1, "compiled"]
    assert runs["unchanged"]["unrelated_edit"] == [1, "loaded"]


def test_read_only_install_uses_user_cache_directory(package, runs):
    assert runs["unchanged"]["read_only"] == [1, "loaded"]
    assert len(list((package.parent / "home").rglob("*.nbc"))) == 1


def test_kernel_runs_without_writable_cache_directory(runs):
    assert runs["portable"]["read_only"] == [1, "compiled"]


def test_corrupt_cache_file_is_recompiled(runs):
    assert runs["edited"]["corrupt_cache"] == [1, "compiled"]


def test_edit_between_import_and_compilation_does_not_cache_stale_code(runs):
    assert runs["first"]["late_edit"] == [1, "compiled"]
    assert runs["edited"]["late_edit"] == [2, "compiled"]
