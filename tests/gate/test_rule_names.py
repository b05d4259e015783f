import pytest

from onnxray.gate import PolicyError, RuleName
from onnxray.gate.rule_names import check_bundle_rule_name, check_rule_name

NAMES = {
    "limits.macs.max": RuleName("limits", limit="macs.max"),
    "scenarios.decode": RuleName("scenarios", "decode"),
    "scenarios.decode.limits.macs.max": RuleName("scenarios", "decode", "limits.macs.max"),
    "targets.ort-cpu-1.20": RuleName("targets", "ort-cpu-1.20"),
    "forbid.com.acme::Warp": RuleName("forbid", "com.acme::Warp"),
    "forbid.severity.error": RuleName("forbid", "severity.error"),
    "run": RuleName("run"),
    "run[against=a.b@1.0]#2.latency.max": RuleName("run", "[against=a.b@1.0]#2", "latency.max"),
}


@pytest.mark.parametrize("part", [None, "decoder", "int8.encoder", "run", "forbid.x"])
@pytest.mark.parametrize("text", NAMES)
def test_a_name_reads_back(text, part):
    name, text = NAMES[text]._replace(part=part), f"{part}:{text}" if part else text
    assert (RuleName.parse(text), str(name)) == (name, text)
    right, wrong = (
        (check_bundle_rule_name, check_rule_name) if part else (check_rule_name, check_bundle_rule_name)
    )
    right(text)
    with pytest.raises(PolicyError):
        wrong(text)


@pytest.mark.parametrize("text", ["fit", "total.file_bytes.max", "parts[*.int8, a]"])
def test_only_a_bundle_has_rules_on_the_whole(text):
    assert str(RuleName.parse(text)) == text
    check_bundle_rule_name(text)
    for check, name in ((check_rule_name, text), (check_bundle_rule_name, f"decoder:{text}")):
        with pytest.raises(PolicyError):
            check(name)


@pytest.mark.parametrize(
    ("text", "nearest"),
    [
        ("limits.mac.max", "limits.macs.max"),
        ("run.latency.maximum", "run.latency.max"),
        ("forbid.dead_nodes", "forbid.dead_node"),
    ],
)
def test_a_misspelt_name_is_refused(text, nearest):
    with pytest.raises(PolicyError, match=f'nearest is "{nearest}"'):
        check_rule_name(text)
