"""Reads the examples out of the manual's pages."""

import re
import shlex
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page: str, language: str) -> list[str]:
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return list(map(textwrap.dedent, found))


def commands(page: str, program: str = "trtgraft") -> list[list[str]]:
    """The arguments of each line that starts the program."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    words = (shlex.split(line, comments=True) for line in lines)
    return [each[1:] for each in words if each[:1] == [program]]
