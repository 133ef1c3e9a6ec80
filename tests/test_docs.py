"""Every example in the manual runs: Python blocks, and the `walkfold` lines of shell blocks."""

import linecache
import re
import shlex
from pathlib import Path

import pytest

from walkfold.cli import app

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_command(line):
    arguments = shlex.split(line, comments=True)[1:]
    assert not app(arguments, standalone_mode=False), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = {}
    for number, (language, title, text) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(text, "utf-8")
        elif language == "python":
            run_cell(text, f"<{page.name} block {number}>", session)
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                if line.startswith("walkfold "):
                    run_command(line)


def run_cell(text, name, session):
    """As a notebook would, keeping the cell's source where it can be looked up."""
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    session.setdefault("__name__", "__main__")
    exec(compile(text, name, "exec"), session)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []
