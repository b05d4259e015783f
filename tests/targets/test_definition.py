import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from onnxray.report.dtypes import canonical_type
from onnxray.targets import (
    Target,
    TargetError,
    builtin_targets,
    describe_target,
    load_target,
    parse_target,
    read_definition,
)
from onnxray.targets.spec import Entry, Rule


@pytest.mark.parametrize("target", builtin_targets().values(), ids=builtin_targets())
def test_a_builtin_target_passes_validation_and_survives_being_described(target):
    assert target.version and target.source.repo
    assert parse_target(json.dumps(describe_target(target)), "copy") == replace(target, id="copy")


def test_builtin_targets_list_cpu_releases_first_in_numeric_order():
    releases = ["1.16", "1.18", "1.20", "1.23", "1.30", "1.31", "1.32"]
    assert list(builtin_targets())[:7] == [f"ort-cpu-{release}" for release in releases]
    assert len(builtin_targets()) >= 22


@pytest.mark.parametrize(
    "source",
    [
        "ops: [Conv, Relu, com.microsoft::Gelu]",
        '["Conv", "ai.onnx::Relu", "com.microsoft:Gelu"]',
        "- Conv\n- Relu:\n- com.microsoft::Gelu\n",
        "# Our NPU\nConv\nRelu\n\ncom.microsoft::Gelu\n",
        "Conv, Relu; com.microsoft::Gelu",
        "ops:\n  Conv:\n  Relu: {}\n  com.microsoft::Gelu: [{}]",
        "\ufeffops:\r\n  - Conv\r\n  - Relu\r\n  - “com.microsoft::Gelu”\r\n".encode(),
        "ops: [Conv, Relu, com.microsoft::Gelu]".encode("utf-16"),
    ],
)
def test_an_operator_list_reads_the_same_however_it_is_written(source):
    target = parse_target(json.loads(json.dumps(read_definition(source))), "npu")
    assert target.ops == dict.fromkeys(["ai.onnx::Conv", "ai.onnx::Relu", "com.microsoft::Gelu"], (Entry(),))
    assert (target.kind, target.coverage, target.basis, target.title) == (
        "runtime",
        "names",
        "documented",
        "npu",
    )


def test_changes_apply_to_a_copy_of_the_base():
    target = parse_target(
        """
        extends: ort-cpu-1.20
        version: 1.10
        remove: [Softmax]
        ops:
          Conv: {types: [FP16, float], opsets: [11, null], rules: [{attribute: group, one_of: [1]}]}
        """,
        "ours",
    )
    rule = Rule(attribute="group", one_of=(1,))
    assert target.ops["ai.onnx::Conv"] == (Entry((11, None), frozenset({"float16", "float32"}), (rule,)),)
    assert (target.version, target.basis, target.opset_range) == ("1.10", "documented", (1, 21))
    assert "ai.onnx::Softmax" not in target.ops
    assert "ai.onnx::Softmax" in load_target("ort-cpu-1.20").ops


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "empty"),
        ("title: x", "has no operators"),
        ("ops: [Covn]", 'unknown operator "Covn". The nearest is "Conv"'),
        ("ops: [matmul]", 'The nearest is "MatMul"'),
        ("ops: [FastGelu]", 'The nearest is "com.microsoft::FastGelu"'),
        ("extend: rknn", 'unknown field "extend". The nearest is "extends"'),
        ("extends: tensort", 'The nearest is "tensorrt"'),
        ("{extends: rknn, remove: [Trilu]}", "rknn does not have Trilu"),
        ("{ops: [Conv], remove: [Relu]}", "nothing to remove from"),
        ("{extends: rknn, ops: [Conv], remove: [Conv]}", "under both"),
        (
            "ops: {Conv: {types: [flaot32]}}",
            'ops.Conv.types: unknown type "flaot32". The nearest is "float32"',
        ),
        ("ops: {Cast: {types: {T3: [bool]}}}", 'unknown type parameter "T3"'),
        ("ops: {Conv: {opsets: [17, 11]}}", "the lower opset first"),
        ("ops: {Conv: {opsets: 11}}", "[lowest, highest]"),
        ("ops: {Conv: {rules: [{attribute: groups, one_of: [1]}]}}", 'The nearest is "group"'),
        ("ops: {Conv: {rules: [{input: 1}]}}", "ops.Conv.rules: a rule is"),
        ("ops: {Conv: {rules: [{input: 1, must_be: const}]}}", 'The nearest is "constant"'),
        ("ops: {Conv: {rules: [{input: 1, all_equal: 3}]}}", "expected 0 or 1"),
        ("ops: {Conv: {rules: [{follows: [Pad]}]}}", "applies only to"),
        ("ops: {Conv: {rules: [{input: 0, max_free_axes: 1}]}}", "applies only to Flatten"),
        ("ops: {Flatten: {rules: [{input: 0, max_free_axes: 0}]}}", "static_shape"),
        ("ops: {Relu: {rules: [{no_value_info: true}]}}", "applies only to ConstantOfShape"),
        (
            "ops: {Conv: [{}, {rules: [{max_inputs: 1}, {}]}]}",
            "(entry 2 of Conv, entry 2 of rules): a rule is",
        ),
        ("ops: {Conv: {unless: [{max_inputs: 1}]}}", "ops.Conv.unless: `unless` belongs under `failures`"),
        ("{ops: [Conv], max_rank:4}", "a colon and a space"),
        ("ops: {Conv: false}", "`remove`"),
        ("{ops: [Conv], max_rank: four}", "max_rank: expected a whole number"),
        ("{ops: [Conv], fallback: ort-cpu-1.20}", "kind: delegate"),
        ("ops: [Conv]\nops: [Relu]", "twice"),
        ("ops: [Conv\n", "not valid YAML or JSON at line 2"),
        (
            "a: &a [x, x, x]\n"
            + "".join(f"{chr(98 + i)}: &{chr(98 + i)} [{f'*{chr(97 + i)},' * 9}]\n" for i in range(8)),
            "too large",
        ),
    ],
)
def test_a_mistake_is_named(source, message):
    with pytest.raises(TargetError) as error:
        parse_target(source, "npu")
    assert message in str(error.value)


@pytest.mark.parametrize("id", ["tensorrt", "ort-cpu-1.99", "a b", "", "a\n"])
def test_an_id_must_be_plain_and_free(id):
    with pytest.raises(TargetError):
        parse_target("ops: [Conv]", id)


def test_a_file_is_named_after_itself_and_a_typo_gets_the_nearest_id(tmp_path):
    for name, id in (("our npu.yaml", "our-npu"), ("rknn.yaml", "own-rknn")):
        (tmp_path / name).write_text("ops: [Conv]")
        assert load_target(str(tmp_path / name)).id == id
    with pytest.raises(TargetError, match='The nearest is "ort-nnapi"'):
        load_target("nnapi")
    with pytest.raises(TargetError, match="cannot be read"):
        load_target(str(tmp_path))


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("tensor(double)", "float64"),
        ("FLOAT8E4M3FN", "float8_e4m3fn"),
        ("seq(map(string, tensor(float)))", "seq(map(string,float32))"),
        ("seq(float32", None),
        ("list(float32)", None),
    ],
)
def test_type_spellings(spelling, name):
    assert canonical_type(spelling) == name


_WORDS = "ops extends remove kind Conv rknn types T rules input attribute must_be rank one_of all_equal opsets source"
_KEYS = st.sampled_from(_WORDS.split())
_DOCUMENTS = st.recursive(
    _KEYS | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(_DOCUMENTS)
def test_any_document_gives_a_target_or_a_clear_error(document):
    for definition in (document, {"ops": {"Conv": document}}, {"ops": {"Conv": {"rules": document}}}):
        try:
            assert parse_target(json.dumps(definition), "npu").ops
        except TargetError as error:
            assert str(error).endswith((".", "?"))


def test_the_manual_has_valid_examples_and_every_field():
    manual = (Path(__file__).parents[2] / "docs" / "targets.md").read_text()
    examples = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    assert [parse_target(example, "ours").kind for example in examples] == ["delegate", "runtime"]
    fields = {*Target.__struct_fields__, *Entry.__struct_fields__} - {"id"}
    assert [name for name in fields if f"`{name}`" not in manual] == []


def test_a_plain_list_may_have_comments():
    target = parse_target("MatMul  # dense\n# activations\nRelu\ncom.microsoft::Gelu\n", "ours")
    assert set(target.ops) == {"ai.onnx::MatMul", "ai.onnx::Relu", "com.microsoft::Gelu"}


LOWER_CASE = """
title: Ours
kind: delegate
basis: measured
version: 1.10
extends: ort-nnapi
fallback: ort-cpu-1.20
source: {repo: ours, commit: 0123}
ops:
  com.microsoft::Gelu:
  Gemm: {types: {T: [float16]}, rules: [{attribute: transA, all_equal: 0}, {input: 1, must_be: constant}]}
  Conv: {rules: [{attribute: auto_pad, one_of: [NOTSET, VALID]}]}
  Pad: {rules: [{attribute: mode, all_equal: reflect}]}
"""
OTHER_CASE = """
ID: ignored
Title: Ours
kind: Delegate
BASIS: Measured
Version: 1.10
Extends: ORT-NNAPI
Fallback: ORT-CPU-1.20
Source: {Repo: ours, Commit: 0123}
Ops:
  com.Microsoft::Gelu:
  Gemm: {Types: {t: [Float16]}, Rules: [{Attribute: transa, All_Equal: 0}, {Input: 1, Must_Be: CONSTANT}]}
  Conv: {rules: [{attribute: AUTO_PAD, one_of: [notset, Valid]}]}
  Pad: {rules: [{attribute: Mode, all_equal: Reflect}]}
"""


def test_letter_case_does_not_matter_in_keys_and_fixed_words():
    target = parse_target(OTHER_CASE, "ours")
    assert target == parse_target(LOWER_CASE, "ours")
    assert (target.kind, target.version, target.source.commit) == ("delegate", "1.10", "0123")
    assert target.ops["ai.onnx::Conv"][0].rules == (Rule(attribute="auto_pad", one_of=("NOTSET", "VALID")),)
    assert load_target("TensorRT").id == "tensorrt"


def test_a_teams_own_names_keep_their_case():
    target = parse_target("ops: {Our.Domain::op: {rules: [{attribute: Mode, one_of: [Fast]}]}}", "ours")
    assert target.ops == {"Our.Domain::op": (Entry(rules=(Rule(attribute="Mode", one_of=("Fast",)),)),)}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{ops: [Conv], Ops: [Relu]}", '"ops" is given twice'),
        ("operators: [Conv]", 'unknown field "operators". The nearest is "ops"'),
        ("operations: [Conv]", 'The nearest is "ops"'),
        ("{ops: [Conv], source: {repository: x}}", 'The nearest is "repo"'),
        ("{ops: [Conv], max_rank: 1e39}", "up to 1,000,000"),
        ("{ops: [Conv], max_rank: " + "9" * 5000 + "}", "a whole number"),
        ({"ops": ["Conv"], "max_rank": 10**5000}, "far too long"),
        ({"ops": {10**5000: None}}, "far too long"),
        ({"ops": ["Conv"], "max_rank": float("inf")}, "a whole number"),
        ('{ops: [Conv], title: "\\U99999999"}', "not valid YAML"),
        ('{ops: [Conv], title: "\\U00110000"}', "not valid YAML"),
        ('{"ops": ["\\ud800"]}', "expected an operator"),
        ("[" * 5000 + "]" * 5000, "nested too deeply"),
        ("ops: &a [*a]", "not valid YAML"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "mapping",
)
def test_an_odd_definition_gets_a_clear_error(source, message):
    with pytest.raises(TargetError) as error:
        parse_target(source, "npu")
    assert message in str(error.value)
    assert str(error.value).encode()


def test_a_name_that_no_file_can_have_is_no_target():
    with pytest.raises(TargetError, match="neither a built-in target nor a file"):
        load_target("a\x00b")
