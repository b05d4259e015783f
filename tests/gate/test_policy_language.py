import codecs

import msgspec
import pytest

from onnxray.gate import Policy, PolicyError, parse_policy
from onnxray.gate.policy import Forbidden, Limit, RequiredTarget

TARGETS = ["ort-cpu-1.20", "tensorrt", "ort-nnapi"]
TEXT = """\
# Größe
baseline: production
limits:
  file_bytes: {max: 100MB, max_increase: 5%}
  macs: {max_increase: 10%, level: warn}
targets: [ort-cpu-1.20, {target: ort-nnapi, macs_share: 90%}]
forbid: [breaking_change, non_finite_weights, GridSample, {op_type: "com.acme::Warp", level: warn}]
"""
POLICY = Policy(
    "production",
    {"file_bytes": Limit(max=10**8, max_increase="5%"), "macs": Limit(max_increase="10%", level="warn")},
    [RequiredTarget("ort-cpu-1.20"), RequiredTarget("ort-nnapi", 0.9)],
    [
        Forbidden("breaking_change"),
        Forbidden("non_finite_weights"),
        Forbidden(op_type="GridSample"),
        Forbidden(op_type="com.acme::Warp", level="warn"),
    ],
)
SAVED_FORMS = {
    "plain": TEXT,
    "bom": codecs.BOM_UTF8 + TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "cp1252": TEXT.encode("cp1252"),
    "spaced units": TEXT.replace("100MB", "100 MB").replace("5%", "5 %"),
    "no-break spaces": TEXT.replace(" ", "\u00a0"),
    "curly quotes": TEXT.replace('"com.acme::Warp"', "“com.acme::Warp”"),
    "trailing tabs": TEXT.replace("\n", "\t\n"),
    "letter case": TEXT.replace("limits", "Limits")
    .replace("max", "MAX")
    .replace("macs", "MACs")
    .replace("nnapi", "NNAPI")
    .replace("warn", "Warn")
    .replace("breaking_change", "Breaking_Change"),
    "json": msgspec.json.format(msgspec.json.encode(POLICY)).replace(b"  ", b"\t"),
    "mapping": msgspec.to_builtins(POLICY),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_policy_reads_the_same_however_it_was_saved(form):
    assert parse_policy(SAVED_FORMS[form], TARGETS) == POLICY


@pytest.mark.parametrize(
    ("metric", "typed", "amount"),
    [
        ("file_bytes", "100MiB", 100 * 2**20),
        ("file_bytes", "1.5 gb", 1_500_000_000),
        ("file_bytes", "1,500,000", 1_500_000),
        ("file_bytes", "1_000", 1000),
        ("file_bytes", "010", 10),
        ("file_bytes", "0", 0),
        ("macs", "1.5e9", 1_500_000_000),
        ("macs", "4.1 GMACs", 4_100_000_000),
        ("parameter_count", "7B", 7_000_000_000),
        ("opset", "17", 17),
    ],
)
def test_amounts(metric, typed, amount):
    assert parse_policy(f"limits:\n  {metric}: {typed}").limits[metric] == Limit(max=amount)


@pytest.mark.parametrize("source", ["baseline: 1.10", '{"baseline": 1.10}'])
def test_a_label_is_not_a_number(source):
    assert parse_policy(source).baseline == "1.10"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "empty"),
        ("# nothing yet\n", "empty"),
        ("- a\n- b", "expected lines"),
        ("limit: {}", 'nearest is "limits"'),
        ("limits: {filebytes: 1}", 'nearest is "file_bytes"'),
        (
            "limits: {macs: {max_increse: 1}}",
            'limits.macs: unknown key "max_increse". The nearest is "max_inc',
        ),
        ("limits: {macs: {level: warn}}", "no bound"),
        ("limits: {macs: {max: , min: 1}}", "limits.macs.max: the value is missing"),
        ("limits: {macs: {max: 1, level: warning}}", 'nearest is "warn"'),
        ("limits: {macs: {max: 5%}}", "max_increase"),
        ("limits: {macs: {max: -1}}", "zero or more"),
        ("limits: {macs: {max: .nan}}", "zero or more"),
        ("limits: {macs: {max: 1e30}}", "too large"),
        ("limits: {macs: {max: 1, min: 2}}", "min is above max"),
        ("limits: {macs: {max_increase: 0.05}}", "% for a percentage"),
        ("limits: {macs: {max: 5MB}}", "unknown unit"),
        ("limits: {macs: {max: 1,500}}", "comma"),
        ("limits: {macs: {max: 1,000,000}}", "comma"),
        ("limits: {macs: {max:5}}", "a colon and a space"),
        ("limits:\n  file_bytes: 1,500 MB", "ambiguous"),
        ("limits:\n  node_count: 5.000", "ambiguous"),
        ("limits:\n\tmacs: 1", "line 2: there is a tab"),
        ("limits: {macs: 1}\nlimits: {opset: 1}", '"limits" twice'),
        ("{forbid: [], Forbid: []}", '"forbid" is given twice'),
        ('{"forbid": [], "forbid": []}', '"forbid" twice'),
        ("limits: {macs: {{ most }}}", "variable"),
        ("```yaml\nforbid: []\n```", "Markdown fence"),
        ('// gate\n{\n  "forbid": []\n}', "starts with #"),
        ("forbid: [a\n", "not valid YAML"),
        ("targets: [tensort]", 'nearest is "tensorrt"'),
        ("targets: [{target: tensorrt, macs_share: 90}]", "90% or 0.9"),
        ("forbid: [breaking_changes]", 'nearest is "breaking_change"'),
        ("forbid: [Gridsample]", 'nearest is "GridSample"'),
        ("forbid: [{level: warn}]", "either a code or an op_type"),
        ("baseline: 'branch:'", "branch:NAME"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        pytest.param(b"\x08\x07\x12\x00", "control characters", id="binary"),
        pytest.param("#" * 300_000, "at most", id="huge"),
    ],
)
def test_an_error_names_its_cause(source, cause):
    with pytest.raises(PolicyError) as raised:
        parse_policy(source, TARGETS)
    assert cause in str(raised.value)
