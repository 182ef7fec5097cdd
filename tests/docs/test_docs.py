"""The manual is true: its commands run, its links lead somewhere, and its tables are current."""

import re
import runpy
import shlex
import shutil
from typing import get_args

import pytest

from lstmconv.diagnostics import Code
from tests.support import FIXTURES, ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "name", ["README.md", "docs/state.md", "docs/time.md", "docs/forms.md", "docs/standalone-c.md"]
)
def test_the_commands_run(name, command, tmp_path):
    shutil.copytree(FIXTURES, tmp_path / "fixtures")
    script = "".join(blocks(ROOT / name, "sh")).replace("python3 scripts/with_env.py ", "")
    lines = [
        shlex.split(line, comments=True)
        for line in script.splitlines()
        if line.startswith("lstmconv ")
    ]
    assert {command(*line[1:]).exit_code for line in lines} == {0}


def test_the_library_examples_run(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path / "fixtures")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(blocks(ROOT / "docs" / "library.md", "python")), names)
    assert names["outputs"]["logits"].shape == (1, 6)


def test_every_code_of_a_note_is_listed():
    page = (ROOT / "docs" / "library.md").read_text(encoding="utf-8")
    assert [code for code in get_args(Code) if f"`{code}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        headings = re.findall(
            r"^#+ (.*)",
            (page.parent / (file or page.name)).read_text(encoding="utf-8"),
            re.MULTILINE,
        )
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ]


def test_the_support_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "support_table.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), (
        "run scripts/support_table.py"
    )
