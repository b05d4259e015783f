import msgspec
import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from onnxray.compare import diff
from onnxray.gate import Baseline, Cause, Policy, Verdict, check, parse_policy
from onnxray.gate.verdict import RuleResult
from onnxray.render.comment import is_worth_a_comment, verdict_comment
from onnxray.render.verdict import verdict_junit, verdict_markdown
from tests.compare.reports import report_of
from tests.gate.runs import finding, sound_run
from tests.gate.test_causes import network

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
RENDERERS = [verdict_comment, verdict_markdown, verdict_junit]


@pytest.fixture(scope="module")
def base():
    return network()


def test_a_comment_leads_with_the_verdict_and_its_cause(base):
    head = network(stride=1, seed=1)
    policy = parse_policy("limits: {macs: {max_increase: 10%}}")
    verdict = check(policy, head, Baseline("7", base, "0123456789abcdef0123", "main"))
    comment = verdict_comment(
        verdict, "net@8", diff=diff(base, head), report_url="http://host/a b", diff_url=None
    )
    title, rule, cause = [line for line in comment.splitlines() if line][:3]
    assert ("Failed" in title, "up 230 k" in rule, "conv1" in cause) == (True, True, True)
    for words in ("7, commit 0123456789ab on main", 'onnxray accept net@8 "reason"', "(<http://host/a%20b>)"):
        assert words in comment
    assert "layer2" not in comment and "tensorrt" not in comment
    assert all("strides" in render(verdict, "net@8") for render in RENDERERS)


def test_a_comment_shows_that_a_forest_grew(base):
    before, after = (
        replace(base, summary=replace(base.summary, tree_count=trees, tree_node_count=7 * trees))
        for trees in (100, 400)
    )
    comment = verdict_comment(check(Policy(), after, Baseline("7", before)), "f@8", diff=diff(before, after))
    assert "| Trees | 100 | 400 |" in comment and "| Tree nodes | 700 | 2,800 |" in comment


@pytest.mark.parametrize("render", RENDERERS)
def test_errors_show_whatever_the_policy_says(render):
    broken = report_of("g (float[2] x) => (float[2] y) { a = Add(y, absent) y = Add(a, x) }")
    verdict = check(Policy(), broken, runs=[sound_run(findings=[finding("non_finite_output")])])
    assert verdict.passed
    assert all(
        code in render(verdict, "m@1") for code in ("cyclic_graph", "dangling_input", "non_finite_output")
    )


def test_two_rules_that_fail_for_one_reason_say_it_once(base):
    run = sound_run(findings=[finding("non_finite_output")])
    verdict = check(parse_policy("run:\nforbid: [{severity: error}]"), base, runs=[run])
    comment = verdict_comment(verdict, "m@1")
    assert comment.count("It has") == 1
    assert "Rules: forbid.severity.error, run." in comment


@pytest.mark.parametrize("render", RENDERERS)
def test_a_verdict_stored_without_its_quotes_reads_the_same(render):
    text = "g (float[2] x) => (float[2] {0}) {{ [unused] a = Neg(x) [last] {0} = Relu(x) }}"
    policy = parse_policy("run:\nforbid: [{severity: error}, breaking_change, dead_node, Relu]")
    run = sound_run(findings=[finding("non_finite_output")])
    verdict = check(
        policy, report_of(text.format("z")), Baseline("1", report_of(text.format("y"))), runs=[run]
    )
    stored = msgspec.to_builtins(verdict)
    assert [cause["in_message"] for result in stored["results"] for cause in result["causes"]] == [True] * 3
    for result in stored["results"]:
        del result["quotes"]
        for cause in result["causes"]:
            del cause["in_message"]
    assert render(msgspec.convert(stored, Verdict), "m@2") == render(verdict, "m@2")


def test_only_new_warnings_are_shown(base):
    old = [
        finding("dead_node", "warning", "a"),
        finding("unused_input", "warning", "a"),
        finding("shape_error"),
    ]
    new = [*old[::2], finding("unused_input", "warning", "ab"), finding("leaked_paths", "warning")]
    run = sound_run(findings=[finding("output_mismatch", "warning"), finding("cut_short", "info")])
    baseline = Baseline("1", replace(base, findings=old), runs=[run])
    verdict = check(Policy(), replace(base, findings=new), baseline, runs=[run])
    assert [each.code for each in verdict.findings] == ["shape_error", "unused_input", "leaked_paths"]


def test_an_unchanged_model_that_passes_needs_no_comment(base):
    retrained, strict = network(seed=1), parse_policy("limits: {macs: 1}")
    assert not is_worth_a_comment(check(Policy(), base, Baseline("1", base, same_files=True)), None)
    assert not is_worth_a_comment(check(Policy(), base, Baseline("1", base)), diff(base, base))
    assert is_worth_a_comment(check(strict, base, Baseline("1", base, same_files=True)), diff(base, base))
    assert is_worth_a_comment(check(Policy(), retrained, Baseline("1", base)), diff(base, retrained))
    assert is_worth_a_comment(check(Policy(), base), None)


def verdict_full_of(text, count):
    results = [
        RuleResult(
            text, False, "failed", f"{n}{text}", causes=[Cause(message=f"{text}{n}", change="")] * count
        )
        for n in range(count)
    ]
    findings = [replace(finding(text, severity), message=text) for severity in ("error", "warning")] * count
    return Verdict(False, text, "Failed.", results, None, text, text, findings, False, [text] * count)


@pytest.mark.parametrize("sign", ["`", "\u202e", "_ ", "x"])
def test_a_comment_is_bounded(sign):
    text = sign * 3000
    comment = verdict_comment(
        verdict_full_of(text, 100), text, diff=None, report_url=text, diff_url=text[:600]
    )
    assert len(comment) < 60_000
    assert "onnxray accept" in comment


@pytest.mark.parametrize(
    "name", ["<img src=x>", "[a](b) **c** @team", "```\n# x", "- a", "1. a", "---", "    a"]
)
def test_names_stay_text(name):
    def structure(text):
        tokens = MARKDOWN.parse(verdict_comment(verdict_full_of(text, 7), text))
        parts = [part.type for token in tokens for part in (token, *(token.children or ()))]
        return [part for part in parts if part not in ("text", "code_inline")]

    assert structure(name) == structure("plain")


def test_advice_shows_no_backticks():
    report = report_of("g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }", {"typo": 2})
    comment = verdict_comment(check(Policy(), report, None), "net@1")
    page = MARKDOWN.render(comment)
    assert "with &quot;dim&quot;" in page and "`" not in page


def test_a_cause_is_listed_unless_its_finding_names_it():
    unused = " ".join(f"[dead{index}] a{index} = Neg(x)" for index in range(5))
    report = report_of(f"g (float[2] x) => (float[2] y) {{ {unused} y = Relu(x) }}")
    (result,) = check(parse_policy("forbid: [dead_node]"), report).results
    assert [cause.in_message for cause in result.causes] == [True, True, True, False, False]
    assert all(cause.in_message == (cause.node in result.message) for cause in result.causes)
