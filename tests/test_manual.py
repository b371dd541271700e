"""The manual's links, paths and flags agree with the repository. It imports no framework."""

import re

import pytest
from support import ROOT

from glovebox.cli.commands import COMMANDS
from glovebox.cli.main import main
from glovebox.wire.requests import REQUESTS

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in found]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.fixture(scope="module")
def sources():
    folders = ("benchmarks", "docs", "examples", "native", "src", "tests")
    found = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    # A folder that was renamed may linger for its cached bytecode.
    return [path for path in found if path.is_file() and "__pycache__" not in path.parts]


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(DOCS / "README.md")}
    assert {page.resolve() for page in DOCS.glob("*.md") if page.name != "README.md"} <= listed


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "tutorial.md"], ids=lambda page: page.name
)
def test_the_files_and_folders_that_a_page_names_exist(page, sources):
    """The tutorial names the reader's own files, and has a test of its own."""
    known = "".join(f"/{path.relative_to(ROOT)}\n" for path in sources)
    named = re.findall(r"`(\w[\w/]*(?:\.py|\.cpp|/))`", prose(page))
    assert not [path for path in named if f"/{path}" not in known]


def test_the_pages_that_the_code_points_at_exist(sources):
    code = "".join(path.read_text() for path in sources if path.suffix == ".py")
    assert not [path for path in re.findall(r"docs/[\w-]+\.md", code) if not (ROOT / path).exists()]


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_every_flag_of_a_command_and_no_other(command, capsys):
    assert main([command, "--help"]) == 0
    usage = capsys.readouterr().out.split("\n\n")[0]
    section = prose(DOCS / "commands.md").split(f"\n## {command}\n")[1].split("\n## ")[0]
    # The synopsis, and the first column of the table.
    listed = "\n".join(re.findall(r"^(?:    .*|\| `--[^|]*)", section, re.MULTILINE))
    flag = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
    assert set(flag.findall(listed)) == set(flag.findall(usage)) - {"-h"}


def test_the_architecture_page_lists_every_request():
    table = prose(DOCS / "architecture.md").split("| Request |")[1].split("\n\n")[0]
    listed = "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", listed)) == set(REQUESTS)
