"""The Python in the manual runs, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from mixlens.studies.analyses.catalogue import ANALYSES
from mixlens.studies.plan import plan_study

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?<!<!-- not run -->\n)```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(ANALYSES, "entropy", ANALYSES["loss"])  # a page adds this entry
    namespace = {"__name__": "page"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 2


def test_study_files_in_the_manual_are_valid(tmp_path):
    studies = blocks(ROOT / "docs/study-files.md", "toml")
    assert studies
    for text in studies:
        (tmp_path / "study.toml").write_text(text)
        assert plan_study(tmp_path / "study.toml").runs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_reference_is_current_and_every_public_name_has_a_docstring():
    text = runpy.run_path(ROOT / "docs/reference.py")["reference"]()
    assert text == (ROOT / "docs/api.md").read_text(), "run `make reference`"
    assert re.findall(r"### (\S+)\n\n`.*`\n\n\n", text) == []
