"""Whatever is typed either raises PolicyError, or reads back the same and can be checked and shown."""

import random

import msgspec
import pytest

from onnxray.gate import Baseline, Policy, PolicyError, Verdict, check, parse_policy, plan
from onnxray.gate.rule_names import check_rule_name
from onnxray.render.comment import verdict_comment
from onnxray.render.verdict import verdict_junit, verdict_markdown
from tests.compare.reports import report_of
from tests.gate.runs import compared_run

TEMPLATES = {
    "baseline: {}": ["auto", "branch:main"],
    "limits: {{macs: {{max_increase: {}}}}}": ["5%", "1e20%", "1k"],
    "limits:\n  file_bytes:\n    max_decrease: {}": ["0.5%", "1MB"],
    "limits:\n  opset: {}": ["17"],
    "limits: {}": ["{macs: 1}"],
    "targets: [{}]": ["tensorrt"],
    "targets:\n- target: tensorrt\n  macs_share: {}": ["90%", "1e-9"],
    "forbid: [{}]": ["Relu", "a.b::C", "{severity: info}", "fails_to_run"],
    "run: {}": ["{}", "[{}, {}]", "true"],
    "run:\n  against: {}\n  outputs: {{min_cosine: 0.9}}": ["m@1"],
    "run:\n  outputs:\n    max_relative_error: {}": ["5%"],
    "run:\n  latency: {}": ["20ms", "1e30s"],
    "run:\n  latency:\n    max_increase: {}": ["10%"],
    "run:\n  peak_memory: {}": ["1GB"],
    "{}": ['{"baseline": "a"}', "run:"],
}
WHOLE_POLICY = """
limits: {macs: 1}
targets: [tensorrt]
forbid: [dead_node]
run: {outputs: {min_cosine: 1}, latency: 1ms, peak_memory: 1}
"""
FRAGMENTS = [
    *(
        "0",
        "1",
        "9" * 38,
        "9" * 5000,
        ".",
        "e39",
        "e99",
        "e-99",
        "%",
        "MB",
        "s",
        "-",
        " ",
        ",",
        ":",
        "::",
        "\n",
    ),
    *("null", "~", "NaN", "true", "[", "]", "{", "}", "&a ", "*a", "!!int ", "? ", "|", "#", "%YAML ", "@"),
    *(
        '"',
        "'",
        "\\U99999999",
        "\\U00110000",
        "\\ud800",
        "\\u201c",
        "\\u00a0",
        "\\0",
        "\\n",
        "\ud800",
        "é",
        "٣",
    ),
]


@pytest.fixture(scope="module")
def pair():
    model = "g (float[N,2] x) => (float[N,{0}] y) <float[2,{0}] w = {{{1}}}> {{ y = MatMul(x, w) }}"
    return report_of(model.format(1, "1, 2")), report_of(model.format(2, "1, 2, 3, 4"))


def assert_usable(policy, pair):
    base, head = pair
    verdict = check(
        policy, head, Baseline("1", base), runs=[compared_run()] * len(plan(policy, head.summary).runs)
    )
    assert msgspec.json.decode(msgspec.json.encode(verdict), type=Verdict) == verdict
    for render in (verdict_markdown, verdict_junit, verdict_comment):
        assert render(verdict, "m@2").encode()
    for result in verdict.results:
        check_rule_name(result.rule)


def random_policy(rng):
    template, sound = rng.choice(list(TEMPLATES.items()))
    parts = [rng.choice(sound), *rng.choices(FRAGMENTS, k=rng.randrange(4))]
    rng.shuffle(parts)
    value = "".join(parts[rng.randrange(2) :])
    return template.format(f'"{value}"' if rng.random() < 0.4 else value)


def places_in(value):
    """Every (container, key) of a document."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def damaged_policy(rng):
    """A whole policy as JSON, with one of its parts removed or replaced."""
    document = msgspec.to_builtins(parse_policy(WHOLE_POLICY))
    container, key = rng.choice(list(places_in(document)))
    if rng.random() < 0.1:
        del container[key]
    else:
        container[key] = rng.choice(
            [None, "", " null", "~", [], {}, [None], [[]], {"": 1}, True, 0, 1.5, "{x}"]
        )
    return msgspec.json.encode(document)


@pytest.mark.parametrize(("generate", "count"), [(random_policy, 3000), (damaged_policy, 1200)])
def test_any_text_is_refused_or_usable(pair, generate, count):
    rng = random.Random(11)
    accepted = 0
    for _ in range(count):
        text = generate(rng)
        try:
            policy = parse_policy(text)
        except PolicyError as error:
            assert 0 < len(str(error).encode()) < 2000, text
            continue
        accepted += 1
        assert parse_policy(msgspec.json.encode(policy)) == policy, text
        assert parse_policy(msgspec.to_builtins(policy)) == policy, text
        assert msgspec.convert(msgspec.to_builtins(policy), Policy) == policy, text
        assert_usable(policy, pair)
    assert accepted > count // 10


def nested_aliases():
    lines = ["- &a0 [x, x]", *(f"- &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 80))]
    return "forbid:\n" + "\n".join(lines)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("limits: {macs: {max_increase: 1e39%}}", "too large"),
        ("limits: {macs: {max_increase: 1e-60%}}", "too small"),
        ("targets: [{target: a, macs_share: 1e-99%}]", "too small"),
        ('baseline: "\\U99999999"', "escape"),
        ('baseline: "\\U00110000"', "escape"),
        ("baseline: &a [*a]", "recursive"),
        ({"limits": {1: 1}}, "must be text"),
        pytest.param({"limits": {"macs": 10**5000}}, "too large", id="huge number"),
        pytest.param('{"limits": {"macs": ' + "9" * 5000 + "}}", "longer than", id="huge JSON number"),
        pytest.param("%YAML 1." + "1" * 5000 + "\n---\nrun:", "%YAML", id="huge version"),
        pytest.param("limits: " + "{a: " * 3000, "nested too deeply", id="deep"),
        pytest.param(nested_aliases(), "one value", id="nested aliases"),
        pytest.param(f"targets: [&a {'x' * 400}{', *a' * 1500}]", "Spelled out", id="repeated alias"),
        pytest.param("run: [" + "{}, " * 21 + "]", "at most 20", id="many runs"),
    ],
)
def test_extreme_input_is_refused_with_its_cause(source, cause):
    with pytest.raises(PolicyError, match=cause):
        parse_policy(source)


def stored_by_first_release(bound):
    limit = {"max": None, "min": None, "max_increase": bound, "max_decrease": None}
    return {
        "baseline": "auto",
        "limits": {"macs": limit | {"allow_partial": False, "level": "fail"}},
        "targets": [{"target": "t" * 600, "macs_share": 1e-101, "level": "warn"}],
        "forbid": [{"code": None, "op_type": "NoLongerKnown", "level": "fail"}],
    }


@pytest.mark.parametrize(("bound", "passes"), [("1" + "0" * 39 + "%", True), ("0." + "0" * 98 + "1%", False)])
def test_what_the_first_release_stored_keeps_its_meaning(pair, bound, passes):
    policy = msgspec.convert(stored_by_first_release(bound), Policy)
    assert (policy.limits["macs"].max_increase, policy.run) == (bound, [])
    assert check(policy, pair[1], Baseline("1", pair[0])).passed == passes
    assert_usable(policy, pair)


def test_the_services_answer_can_be_sent_back():
    answer = msgspec.to_builtins(Policy("prevous")) | {"warnings": ["No version is called prevous."]}
    assert parse_policy(answer) == Policy("prevous")
