"""The API reference matches the public API, and the links between the pages resolve."""

import importlib
import inspect
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGE_PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGE_PATHS += sorted(ROOT.glob("bundle/docs/*.md"))
PUBLIC_PACKAGES = [
    ".".join(path.parent.relative_to(ROOT / "src").parts)
    for path in sorted(ROOT.glob("src/**/__init__.py"))
    if "__all__" in path.read_text(encoding="utf-8")
]


def read_prose(path):
    """Return the text of a Markdown file without its fenced code blocks."""
    return re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_anchors(path):
    """Return the anchors that GitHub derives from the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.+)$", read_prose(path), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_relative_links(path):
    """Return the targets of a page's links and images, except for those with a URL scheme."""
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", read_prose(path)) if not urlsplit(target).scheme]


def find_broken_links(path):
    """Return the relative links of a page whose file or anchor does not exist."""
    broken_links = []
    for link in list_relative_links(path):
        file_name, _, anchor = unquote(link).partition("#")
        target_path = path.parent / file_name if file_name else path
        if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
            broken_links.append(link)
    return broken_links


def read_api_section(package_name):
    """Return the documented argument names of each name in one package's section of the API reference."""
    _, _, text = read_prose(ROOT / "docs/api.md").partition(f"## `{package_name}`\n")
    rows = re.findall(r"^\| `(\w+)(.*?)`", text.partition("\n## ")[0], flags=re.MULTILINE)
    return {name: re.findall(r"\w+", arguments) for name, arguments in rows}


@pytest.mark.parametrize("package_name", PUBLIC_PACKAGES)
def test_api_reference_lists_exactly_the_public_names(package_name):
    assert set(read_api_section(package_name)) == set(importlib.import_module(package_name).__all__)


@pytest.mark.parametrize("package_name", PUBLIC_PACKAGES)
def test_documented_arguments_are_in_the_signatures(package_name):
    package = importlib.import_module(package_name)
    unknown_arguments = [
        f"{name}({argument})"
        for name, arguments in read_api_section(package_name).items()
        for argument in arguments
        if argument not in inspect.signature(getattr(package, name)).parameters
    ]
    assert unknown_arguments == []


@pytest.mark.parametrize("path", PAGE_PATHS, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_relative_links_and_anchors_resolve(path):
    assert find_broken_links(path) == []


def test_missing_files_and_anchors_are_reported(tmp_path):
    (tmp_path / "other.md").write_text("## GLIA-Net's `weights`\n```bash\n# comment\n```\n")
    page_path = tmp_path / "page.md"
    valid_links = ["#title", "other.md", "other.md#glia-nets-weights", "https://example.org/page#anchor"]
    broken_links = ["#absent", "absent.md", "other.md#title", "other.md#comment"]
    page_path.write_text("# Title\n" + " ".join(f"[text]({link})" for link in valid_links + broken_links))
    assert find_broken_links(page_path) == broken_links


def test_readme_links_to_every_page():
    linked_paths = {ROOT / link for link in list_relative_links(ROOT / "README.md")}
    assert set(PAGE_PATHS) - linked_paths == {ROOT / "README.md"}
