"""The manual stays short, its links lead somewhere, and its flags exist."""

import re

import pytest
import typer

from tests.support.manual import ROOT, commands
from trtgraft.cli.app import app

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, *ROOT.glob("samples/*.md"), *sorted(ROOT.glob("benchmarks/**/*.md"))]
each_page = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_it_has_at_most_25000_words_besides_generated_tables():
    generated = re.compile(r"<!-- \S+ writes the rest of this page. -->.*", re.DOTALL)
    assert sum(len(generated.sub("", page.read_text()).split()) for page in MANUAL) <= 25_000


@each_page
def test_links_lead_to_files_and_headings(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_every_page_is_listed():
    lists = [ROOT / "README.md", ROOT / "docs/operators.md"]
    listed = {p.parent / n for p in lists for n in re.findall(r"\]\(([^)#]+)", p.read_text())}
    assert set(MANUAL[1:]) - listed == set()


@each_page
def test_the_commands_have_the_flags_that_are_shown(page):
    known = typer.main.get_command(app).commands
    for name, *arguments in commands(page):
        flags = {flag for parameter in known[name].params for flag in parameter.opts}
        assert {each for each in arguments if each.startswith("-")} <= flags
        needed = [each.opts for each in known[name].params if each.required]
        assert all({*opts} & {*arguments} for opts in needed if opts[0].startswith("-"))
