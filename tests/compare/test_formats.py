"""Names from a model stay text, as a Markdown parser, an XML parser and a terminal see them."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from onnxray.cli.local.common import print_outline
from onnxray.compare.changes.notes import attribute_note
from onnxray.compare.records import Change
from onnxray.gate import Verdict
from onnxray.gate.verdict import RuleResult
from onnxray.render.diff import diff_markdown
from onnxray.render.verdict import verdict_junit, verdict_markdown, verdict_outline
from onnxray.text.blocks import Table
from onnxray.text.plain import to_text
from tests.compare.reports import diff_of, model_of

NAMES = [
    "<img src=x>",
    "a|b\\|c",
    "`` ` @team `a_b`",
    "[link](https://example.com) ![i](u) www.example.com",
    "**bold** _slanted_ ~~struck~~ $x$ &amp; #12 :tada:",
    "]]></failure>\\",
]
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def verdict_saying(message):
    return Verdict(False, "1", "Failed.", [RuleResult("forbid.dead_node", False, "failed", message)])


def inline_parts(markdown):
    return [token.children for token in MARKDOWN.parse(markdown) if token.type == "inline"]


@pytest.mark.parametrize("name", NAMES)
def test_markdown_shows_a_name_as_it_is(name):
    cell = inline_parts(verdict_markdown(verdict_saying(name), "m@2"))[-1]
    assert {part.type for part in cell} <= {"text", "code_inline"}
    assert "".join(part.content for part in cell) == name
    outside_code = "".join(part.content for part in cell if part.type == "text")
    assert not any(sign in outside_code for sign in ("@", "#", "://", "www.", ":tada:", "$"))


@pytest.mark.parametrize("name", NAMES)
def test_a_diff_shows_a_name_as_it_is(name):
    head = model_of("g (float[2] x) => (float[2] y) { a = Abs(x) y = Relu(a) }")
    head.graph.node[0].name = name
    markdown = diff_markdown(diff_of("g (float[2] x) => (float[2] y) { y = Relu(x) }", head))
    lines = ["".join(part.content for part in parts) for parts in inline_parts(markdown)]
    assert any(line.startswith(f'Added Abs "{name}"') for line in lines)


@pytest.mark.parametrize("name", NAMES)
def test_junit_shows_a_name_as_it_is(name):
    root = ElementTree.fromstring(verdict_junit(verdict_saying(name), "m@2").encode())
    assert root.find("testsuite/testcase/failure").get("message") == name


def test_control_characters_are_spelled_out(capsys):
    verdict = verdict_saying("a\n::error::b\x1b[2J\x00\uffff")
    print_outline(verdict_outline(verdict, "m@2"))
    assert "a\\n::error::b\\x1b[2J\\x00" in capsys.readouterr().out
    assert "\\x1b" in ElementTree.fromstring(verdict_junit(verdict, "m@2").encode()).findtext(".//failure")


def test_junit_fails_only_what_stops_the_build():
    statuses = ("passed", "failed", "warning", "accepted", "skipped")
    verdict = Verdict(False, None, "Failed.", [RuleResult(s, s == "passed", s, "Why.") for s in statuses])
    suite = ElementTree.fromstring(verdict_junit(verdict, "m@2").encode()).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("5", "1", "1")
    assert [case.get("name") for case in suite.findall("testcase[failure]")] == ["failed"]


@pytest.mark.parametrize(
    ("op_type", "name", "base", "head", "note"),
    [
        ("Cast", "to", 10, 11, "float16 → float64"),
        (
            "Scaler",
            "scale",
            [0.5] * 30,
            [0.5] * 25 + [2.0] * 5,
            "differs in 5 of 30 elements, first at 25: 0.5 → 2",
        ),
    ],
)
def test_an_attributes_change_is_readable(op_type, name, base, head, note):
    assert attribute_note(op_type, name, Change(base, head)) == note


def test_a_terminal_colours_a_row_by_its_status_and_not_by_its_words():
    table = Table(["Result"], [["FAILED"], ["passed"]], statuses=("failed", "skipped"))
    assert to_text([table], styled=True).splitlines()[1:] == ["\x1b[31m| FAILED\x1b[0m", "| passed"]
    assert "\x1b" not in to_text([table])
