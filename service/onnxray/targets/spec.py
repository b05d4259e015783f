"""The facts of one deployment target. docs/targets.md describes each field."""

from functools import cached_property
from typing import Any, Literal

import msgspec

from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.compatibility import Basis, Coverage, Pattern, Product, TargetKind, Trait

ORT_CPU_PREFIX = "ort-cpu-"

# Inclusive; None is an open end.
OpsetRange = tuple[int | None, int | None]
Scalar = int | float | str


class TargetError(ValueError):
    """A target cannot be found or its definition is wrong. The text names the cause and the remedy."""


class Rule(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    input: int | None = None
    attribute: str | None = None
    must_be: (
        Literal[
            "constant",
            "static_shape",
            "absent",
            "present",
            "positive",
            "non_empty",
            "per_tensor",
            "unquantized",
        ]
        | None
    ) = None
    rank: tuple[int, ...] | None = None
    all_equal: Scalar | None = None
    one_of: tuple[Scalar, ...] | None = None
    at_most: int | None = None
    max_axis: int | None = None
    quantized_as: frozenset[str] | None = None
    max_free_axes: int | None = None
    max_inputs: int | None = None
    max_outputs: int | None = None
    axis_count: tuple[int, ...] | None = None
    last_axis: bool | None = None
    no_broadcast: bool | None = None
    same_type: bool | None = None
    follows: tuple[str, ...] | None = None
    equal_branch_ranks: bool | None = None
    typed_body: bool | None = None
    no_value_info: bool | None = None
    usual_rounding: bool | None = None
    bounds: tuple[tuple[float | None, float | None], ...] | None = None
    product: tuple[Product, ...] | None = None
    without: Trait | None = None

    @property
    def is_about_free_shapes(self) -> bool:
        return self.must_be == "static_shape" or self.max_free_axes is not None


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One way in which an operator is supported."""

    opsets: OpsetRange | None = None
    types: frozenset[str] | dict[str, frozenset[str]] | None = None  # Of input 0, or by type parameter.
    rules: tuple[Rule, ...] = ()
    caveat: str | None = None
    advice: str | None = None  # Failures only: what to do, in place of what the rules suggest.
    unless: tuple[Rule, ...] = ()  # Failures only: a node that meets any one of these is spared.
    certain_for: "Entry | None" = None  # Failures only: a node that does not match this too is undecided.
    doubt: str | None = None  # Failures only: why a node that matches is undecided, whatever others say.
    failed_share: float | None = None  # Failures only: how many such probes failed. A node is then undecided.
    wrong_answer: bool = False  # Failures only: a node that matches is taken, and computed wrongly.
    fatal: bool = False  # Failures only: a node that matches is taken, and fails to compile or run.

    @property
    def is_taken(self) -> bool:
        return self.wrong_answer or self.fatal


class Source(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    repo: str | None = None
    path: str | None = None
    commit: str | None = None
    package: str | None = None


class Target(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    id: str
    title: str
    kind: TargetKind = "runtime"
    version: str | None = None
    basis: Basis = "documented"
    source: Source | None = None
    extends: str | None = None
    caveats: tuple[str, ...] = ()
    onnx_runtime: bool = False
    fallback: str | None = None
    max_ir_version: int | None = None
    opset_range: OpsetRange | None = None
    tested_opset_range: OpsetRange | None = None
    max_domain_opsets: dict[str, int] = {}
    dynamic_shapes: bool | None = None
    max_rank: int | None = None
    max_axis: int | None = None
    subgraphs: bool = True
    local_functions: bool = True
    slices_shapes: bool = True  # Whether it heeds the `start` and `end` of a Shape.
    folds_vectors: bool = (
        True  # Whether it broadcasts a vector along the last axis in arithmetic on constants.
    )
    folds_constants: bool = False  # Probed runtimes only: its converter computes them, for fixed shapes.
    folds_only: frozenset[str] | None = None  # If set, it folds no operator but these and those in `ops`.
    converter_runtime: str | None = None  # The CPU target in which its converter must first load the model.
    complete: bool = True
    exact_types: bool = True
    refused_types: frozenset[str] = frozenset()
    refused_constant_types: frozenset[str] = frozenset()
    refused_constant_attributes: frozenset[str] = frozenset()  # Of Constant nodes, such as value_ints.
    refused_input_types: frozenset[str] = frozenset()
    refused_output_types: frozenset[str] = frozenset()
    probes: int | None = None  # How many real loads the facts were drawn from.
    qdq_units: bool = False
    qdq_ops: frozenset[str] | None = None
    edge_quantizers: bool = True  # Whether it quantizes the model's inputs, and dequantizes its outputs.
    lone_quantizers: bool = True  # Whether it takes a quantizer whose neighbours are on the CPU.
    # It computes float64 as float32, unless the tensor is an input or output of the model or of a partition.
    narrows_float64: bool = False
    max_int64_edge_rank: int | None = None  # Of an int64 tensor that enters or leaves a partition.
    needs_partition_input: bool = False  # It fails on a partition that reads nothing but constants.
    patterns: frozenset[Pattern] = frozenset()
    remove: frozenset[str] = frozenset()
    failures: dict[str, tuple[Entry, ...]] = {}
    ops: dict[str, tuple[Entry, ...]] = {}

    @property
    def release(self) -> str:
        """The release that a built-in CPU target of ONNX Runtime stands for, such as "1.20"."""
        return self.id.removeprefix(ORT_CPU_PREFIX)

    @cached_property
    def coverage(self) -> Coverage:
        """What the facts say of most operators."""
        typed = limited = 0
        for entries in self.ops.values():
            typed += any(entry.types for entry in entries)
            limited += any(entry.rules or entry.opsets for entry in entries)
        if self.probes or typed > len(self.ops) / 2:
            return "types"
        return "limits" if limited > len(self.ops) / 5 else "names"

    @cached_property
    def limits_every_node(self) -> bool:
        limits = (
            self.max_rank is not None,
            self.max_axis is not None,
            self.qdq_ops is not None,
            self.dynamic_shapes is False,
        )
        return any(limits) or bool(self.refused_types) or not self.subgraphs or not self.edge_quantizers


def operator_key(name: str) -> str:
    return name if "::" in name else f"{DEFAULT_DOMAIN}::{name}"


def short_name(key: str) -> str:
    return key.removeprefix(f"{DEFAULT_DOMAIN}::")


def within(opset: int, opsets: OpsetRange | None) -> bool:
    low, high = opsets or (None, None)
    return (low is None or opset >= low) and (high is None or opset <= high)


def describe_target(target: Target, *, ops: bool = True) -> dict[str, Any]:
    """Returns the target as JSON, with or without its operators."""
    shown = target if ops else msgspec.structs.replace(target, ops={}, failures={})
    facts: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(shown, order="deterministic"))
    if not ops:
        del facts["ops"], facts["failures"]
    return facts | {"coverage": target.coverage, "operator_count": len(target.ops)}
