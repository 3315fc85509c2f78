"""Whatever a release's manual showed can still be called as it was. Additions are free.

Each line of released_interface.txt is a name with its parameters, where `?` marks one with a
default and `*` starts the keywords, or `$` and a command with its flags. The last line has
the keywords that `build` and its like share.
"""

import inspect
import pkgutil
from pathlib import Path

import pytest
import typer

from trtgraft.building.options import BuildOptions
from trtgraft.cli.app import app

*LINES, OPTIONS = Path(__file__).with_name("released_interface.txt").read_text().splitlines()
NAMES = dict(line.rstrip(")").partition("(")[::2] for line in LINES if line[0] != "$")
COMMANDS = {line.split()[1]: set(line.split()[2:]) for line in LINES if line[0] == "$"}


@pytest.mark.parametrize("name", NAMES)
def test_names_and_parameters(name):
    if name.startswith("trtgraft.torch"):
        pytest.importorskip("torch")
    found = pkgutil.resolve_name(name)
    if not NAMES[name]:
        assert found is not None
        return
    parameters = dict(inspect.signature(found).parameters)
    parameters.pop("self", None)
    signature = inspect.Signature(parameters.values())
    by_position = NAMES[name].partition("*")[0].replace("?", "").split()
    assert list(signature.bind_partial(*by_position).arguments) == by_position
    released = NAMES[name].replace("*", "").split()
    assert {each.rstrip("?") for each in released} <= parameters.keys()
    signature.bind(**{each: None for each in released if not each.endswith("?")})


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_and_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    assert COMMANDS[command] <= {flag for parameter in parameters for flag in parameter.opts}


def test_options():
    assert set(OPTIONS.split()[1:]) <= vars(BuildOptions()).keys()
