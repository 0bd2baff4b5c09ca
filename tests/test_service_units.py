"""The manual's systemd units are valid, and their commands parse."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from vedette.cli.main import app

PAGE = Path(__file__).parents[1] / "docs/how-to/run-as-a-service.md"
UNITS = dict(re.findall(r"```ini\n# /etc/systemd/system/(\S+)\n(.*?)```", PAGE.read_text(), re.S))
PROGRAM = "/usr/local/bin/vedette"


def test_units_run_watch_serve_and_join():
    commands = typer.main.get_command(app).commands
    names = []
    for unit in UNITS.values():
        (line,) = re.findall(rf"ExecStart={PROGRAM} (.+)", unit.replace("\\\n", ""))
        name, *arguments = shlex.split(line)
        commands[name].make_context(name, arguments)
        names.append(name)
    assert names == ["watch", "serve", "join"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(tmp_path):
    for name, unit in UNITS.items():
        (tmp_path / name).write_text(unit.replace(PROGRAM, sys.executable))
    command = "systemd-analyze", "verify", "--man=no", *tmp_path.iterdir()
    process = subprocess.run(command, capture_output=True, text=True)
    # An unknown key or an invalid value is only a warning, which names the unit.
    assert (process.returncode, re.findall(r".*vedette.*", process.stderr)) == (0, [])
