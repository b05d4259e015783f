"""Names, the fit of parts and the policy's language, none of which needs a service."""

import re
from types import SimpleNamespace

import msgspec
import pytest
from onnx import TensorProto, helper

from onnxray.gate import Policy, PolicyError, parse_policy
from onnxray.gate.bundles.contents import check_fit
from onnxray.gate.bundles.policy import BundlePolicy, PartRules, parse_bundle_policy
from onnxray.modelfile.input_names import read_input_names
from onnxray.modelfile.part_names import name_parts, part_name
from onnxray.report import ModelError
from onnxray.report.graph import Port
from onnxray.text.names import MODEL_NAME
from tests.support.builders import graph, model, value


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("encoder_model.onnx", "encoder_model"),
        ("int8/Encoder.ONNX", "int8.Encoder"),
        ("model.quant.onnx", "model.quant"),
        ("my model (2).onnx", "my-model-2"),
    ],
)
def test_a_part_is_named_after_its_path(path, name):
    assert name_parts("b", [path, "config.json", ".venv/x.onnx", "._x.onnx"]) == {name: path}


def test_other_scripts_give_distinct_and_stable_names():
    names = name_parts("b", ["编码器.onnx", "解码器.onnx", "d\u00e9codeur.onnx", "+.onnx"])
    assert len(names) == 4 and all(re.fullmatch(MODEL_NAME, f"b.{name}") for name in names)
    assert names[part_name("de\u0301codeur.onnx")] == "d\u00e9codeur.onnx"


@pytest.mark.parametrize(
    ("paths", "words"),
    [
        (["a/b.onnx", "a.b.onnx"], "'a.b.onnx' and 'a/b.onnx' would both be the part a.b"),
        (["x" * 127 + ".onnx"], "longer than 128"),
        (["config.json"], "no .onnx file"),
        ([f"{number}.onnx" for number in range(201)], "at most 200"),
    ],
)
def test_names_that_cannot_be_used_are_refused(paths, words):
    with pytest.raises(ModelError, match=words):
        name_parts("b", paths)


def test_the_names_of_inputs_are_read_without_onnx():
    frames = helper.make_tensor_sequence_value_info("frames", TensorProto.FLOAT, ["height", 3])
    proto = model(graph([], [value("x", ["batch", None]), frames], [value("y", ["only_out"])]))
    names = read_input_names(proto.SerializeToString())
    assert (names.inputs, names.dims) == ({"x", "frames"}, {"batch", "height"})
    assert names.has_dim("x[1]") and not names.has_dim("y[0]")


def part(inputs=None, outputs=None, dtype="float32"):
    def ports(shapes):
        return [Port(name, dtype, shape) for name, shape in (shapes or {}).items()]

    return SimpleNamespace(inputs=ports(inputs), outputs=ports(outputs))


def whisper(suffix="", dtype="float32", heads=6):
    """The ports of optimum's export of whisper-tiny, with one layer."""
    hidden = {"encoder_hidden_states": ["batch", "frames", 384]}
    own, cross = ["batch", 6, "past + tokens", 64], ["batch", 6, "frames", 64]
    present = {"present.0.decoder.key": own, "present.0.encoder.key": cross}
    past = {f"past_key_values.0.{side}.key": ["batch", heads, "past", 64] for side in ("decoder", "encoder")}
    parts = {
        "encoder_model": part({}, {"last_hidden_state": ["batch", 1500, 384]}, dtype),
        "decoder_model": part(hidden, present, dtype),
        "decoder_with_past_model": part(past, {"present.0.decoder.key": own}, dtype),
        "decoder_model_merged": part(hidden | past, present, dtype),
    }
    return {name + suffix: each for name, each in parts.items()}


def gives(shape, dtype="float32"):
    return part(outputs={"h": shape}, dtype=dtype)


def takes(shape, dtype="float32"):
    return part({"h": shape}, dtype=dtype)


def cached(dtype):
    return part({"past_key_values.0.key": [1, 2, "n", 8]}, {"present.0.key": [1, 2, "m", 8]}, dtype)


FITTING = {
    "whisper in three precisions": whisper() | whisper("_fp16", "float16") | whisper("_int8"),
    "a free size": {"a": gives([1, 1500, 4]), "b": takes(["batch", None, 4])},
    "an unknown rank": {"a": gives(None), "b": takes([1, 4])},
    "one part in float16 too": {"a": gives([4]), "b": takes([4]), "b_fp16": takes([4], "float16")},
    "mixed precisions": {"a.fp16": gives([4], "float16"), "b": takes([4])},
    "a variant by no known name": {"a": gives([4]), "b": takes([4]), "b_h": takes([4], "float16")},
    "two sizes of model": {"s.a": gives([4]), "s.b": takes([4]), "l.a": gives([8]), "l.b": takes([8])},
    "a diffusion pipeline": {
        "unet": part({"sample": ["batch", 4, "h", "w"]}, {"out_sample": ["batch", 4, "h", "w"]}),
        "vae_decoder": part({"latent_sample": ["batch", 4, "h", "w"]}, {"sample": ["batch", 3, "H", "W"]}),
    },
    "variants with a cache": {"model": cached("float32"), "model_gpu": cached("float16")},
    "a cache of fixed length": {
        "prefill": part(outputs={"present.0.key": [1, 2, 128, 8]}),
        "decode": part({"past_key_values.0.key": [1, 2, 1023, 8]}),
    },
}
MISFITS = {
    "width": ({"a": gives(["n", 8]), "b": takes(["n", 4])}, "a", "b"),
    "rank": ({"a": gives([1, 4]), "b": takes([4])}, "a", "b"),
    "type": ({"a": gives([4], "float16"), "b": takes([4])}, "a", "b"),
    "one variant": ({"a": gives([4]), "a_int8": gives([8]), "b": takes([4])}, "a_int8", "b"),
    "type in one precision": (
        {"a": gives([4]), "b": takes([4]), "a_fp16": gives([4]), "b_fp16": takes([4], "float16")},
        "a_fp16",
        "b_fp16",
    ),
    "heads of a cache": (
        whisper() | whisper("_int8", heads=8),
        "decoder_model_int8",
        "decoder_with_past_model_int8",
    ),
}


@pytest.mark.parametrize("name", FITTING)
def test_parts_that_fit_raise_no_alarm(name):
    assert check_fit(FITTING[name]).misfits == []


@pytest.mark.parametrize("name", MISFITS)
def test_a_misfit_names_both_parts(name):
    parts, giver, taker = MISFITS[name]
    assert re.search(rf"output \S+ of {giver} \(.*input \S+ of {taker} \(", check_fit(parts).misfits[0])


POLICY = """
limits: {file_bytes: 100MB, macs: 1G}
forbid: [breaking_change]
run: {outputs: {min_cosine: 0.999}}
total: {file_bytes: {max: 1GB, max_increase: 5%}}
parts:
  "*_int8, *_q4":
    limits: {file_bytes: 30MB}
    forbid: [Loop]
  decoder*:
    run: false
  vocoder:
"""


def test_a_pattern_adds_to_the_rules_for_every_part():
    policy = parse_bundle_policy(POLICY)
    plain, small, decoder = map(policy.for_part, ("encoder", "encoder_q4", "decoder_int8"))
    assert {name: limit.max for name, limit in small.limits.items()} == {"file_bytes": 30e6, "macs": 1e9}
    assert [each.code or each.op_type for each in small.forbid] == ["breaking_change", "Loop"]
    assert (len(small.run), decoder.run, decoder.limits) == (1, [], small.limits)
    assert plain == parse_policy(POLICY.partition("total")[0])


def test_the_json_form_of_a_policy_reads_back_the_same():
    policy = parse_bundle_policy(POLICY)
    spelled_out = msgspec.json.encode(policy)
    assert parse_bundle_policy(spelled_out) == policy == msgspec.json.decode(spelled_out, type=BundlePolicy)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("total: {macs: 1G}", 'total: unknown metric "macs"'),
        ("parts: {a: {baseline: auto}}", 'parts.a: unknown key "baseline"'),
        ("parts: {int8/a: {}}", "not a pattern"),
        ("parts: [a]", "parts: expected lines"),
        ("parts: {a: {targets: [nowhere]}}", 'unknown target "nowhere"'),
        ("fit: maybe", "fail, warn, off"),
    ],
)
def test_a_bad_policy_names_the_place(text, words):
    with pytest.raises(PolicyError, match=words):
        parse_bundle_policy(text, ["tensorrt"])


@pytest.mark.parametrize("text", ["total:\nparts:\nfit: off", "total: null\nparts: null\nfit: OFF"])
def test_empty_sections_are_left_out(text):
    assert parse_bundle_policy(text) == BundlePolicy(fit="off")


def test_a_pattern_can_set_every_key_of_a_policy_but_the_baseline():
    assert set(PartRules.__struct_fields__) == set(Policy.__struct_fields__) - {"baseline"}
