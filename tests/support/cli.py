"""Runs the command line in this process."""

import contextlib
import io
import json
from dataclasses import dataclass
from typing import Any

from trtgraft.cli import main


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str

    def json(self) -> Any:
        return json.loads(self.stdout)


def run_cli(*arguments: object) -> Outcome:
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return Outcome(int(stop.code or 0), stdout.getvalue(), stderr.getvalue())
    raise AssertionError("the command line returned without an exit status")
