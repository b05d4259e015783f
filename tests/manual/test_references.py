"""What the manual refers to exists: pages, headings, commands and options. Its policies are valid."""

import re

import pytest
import yaml

from onnxray.gate import parse_policy
from onnxray.gate.bundles.policy import parse_bundle_policy
from scripts import generate_reference
from tests.manual.pages import (
    CODE_SPAN,
    INVOCATION,
    OPTION,
    PAGES,
    code_blocks,
    commands,
    lines_of_code,
    options_of,
    page_name,
    without_code_blocks,
)
from tests.support.servers import ROOT

every_page = pytest.mark.parametrize("page", PAGES, ids=page_name)

_KEYS_OF_A_POLICY = {"baseline", "limits", "scenarios", "targets", "forbid", "run"}


def anchors_of(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", without_code_blocks(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Each link within the repository, as its file and its anchor."""
    prose = CODE_SPAN.sub("code", without_code_blocks(page.read_text()))
    for link in re.findall(r"\]\(([^)\s]+)\)", prose):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield ((page.parent / path).resolve() if path else page), anchor


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {file for file, _ in links_of(readme)} == {readme}


@every_page
def test_every_command_exists_and_takes_the_options_shown(page):
    known = commands()
    for line in lines_of_code(page):
        for name, arguments in INVOCATION.findall(line):
            assert name in known, line
            assert set(OPTION.findall(arguments)) <= options_of(known[name]), line


@every_page
def test_an_option_that_is_named_alone_belongs_to_some_command(page):
    known = set().union(*map(options_of, commands().values()))
    named = {
        option for line in lines_of_code(page) if line.startswith("--") for option in OPTION.findall(line)
    }
    assert named - known == set()


def test_every_policy_in_the_manual_is_valid():
    blocks = [block for page in PAGES for block in code_blocks(page.read_text()) if block.language == "yaml"]
    policies = [block.text for block in blocks if _KEYS_OF_A_POLICY & set(yaml.safe_load(block.text))]
    assert policies
    for policy in policies:
        is_for_a_bundle = "parts" in yaml.safe_load(policy)
        (parse_bundle_policy if is_for_a_bundle else parse_policy)(policy)


def test_the_reference_is_the_generated_one():
    page = generate_reference.PAGE.read_text()
    assert page == generate_reference.reference(), "Run `python -m scripts.generate_reference`."
