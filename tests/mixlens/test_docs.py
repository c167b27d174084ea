"""The Python in the manual runs, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from tests.planning import plan_study

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"  # `make test-readme` runs its code, which needs the demo
MANUAL = sorted((ROOT / "docs").glob("*.md"))
# The examples of these two pages have tests of their own.
HOW_TO = [page for page in MANUAL if page.name not in ("architecture.md", "your-loop.md")]


def blocks(page, language):
    return re.findall(rf"(?<!<!-- not run -->\n)```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", HOW_TO, ids=lambda p: p.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "page"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 2


@pytest.mark.parametrize("page", ["studies.md", "interventions.md"])
def test_study_files_in_the_manual_are_valid(page, tmp_path):
    studies = blocks(ROOT / "docs" / page, "toml")
    assert studies
    for text in studies:
        (tmp_path / "study.toml").write_text(text)
        assert plan_study(tmp_path / "study.toml").runs


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    """What GitHub makes of the page's headings. It numbers those that repeat."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{i}" if i else name for name in names for i in range(names.count(name))}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "a.md"
    links = ["#is-mlx-ok", "a.md#is-mlx-ok", "#comment", "a.md#gone", "b.md"]
    page.write_text("# Is `ml.x` OK?\n```\n# comment\n```\n" + " ".join(f"[x]({x})" for x in links))
    assert broken_links(page) == links[2:]


def test_the_index_lists_every_page():
    index = ROOT / "docs/index.md"
    listed = re.findall(r"\]\(([\w-]+\.md)", index.read_text())
    assert {page.name for page in MANUAL} == {index.name, *listed}


@pytest.mark.parametrize(
    ("last", "status"),
    [("echo $WORD  # a comment", 0), ("(echo refuted; exit 3)", 3), ("true", 1)],
    ids=["prints", "fails", "is silent"],
)
def test_readme_commands_share_a_shell_and_must_succeed_and_print(tmp_path, last, status):
    (tmp_path / "settings").write_text("WORD=kept")
    readme = tmp_path / "README.md"
    readme.write_text(f"```sh\nmake nothing\nsource ./settings\n\n# Why?\n{last}\necho end\n```")
    assert runpy.run_path(ROOT / "tests/run_readme.py")["run"](readme) == status


def test_every_block_of_the_readme_is_run():
    languages = re.findall(r"```(\w*)\n.*?```", README.read_text(), re.S)
    assert set(languages) == {"sh", "python"}


@pytest.mark.parametrize(
    "page", [p for p in MANUAL if p.name != "architecture.md"], ids=lambda page: page.name
)
def test_each_page_opens_with_an_example(page):
    assert "```python" in page.read_text().split("\n## ")[0]
