"""Every field of a target's definition. A new one is a field here and of its record in `targets.spec`.

The values come from `read_definition`, so numbers, booleans and nulls are no longer text.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn, TypeVar, get_args

from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.compatibility import (
    BROADCASTING,
    COUNTING_AXES,
    COUNTING_FREE_AXES,
    FUSABLE_OPERATORS,
    LARGEST_UNRECORDED,
    MULTIPLYING,
    NOTING_VALUE_INFO,
    ROUNDING,
    Basis,
    Pattern,
    Product,
    TargetKind,
    Trait,
)
from onnxray.report.dtypes import DTYPES, canonical_type
from onnxray.targets.catalog import builtin_targets, known_operators, operator_table, ort_cpu_targets
from onnxray.targets.spec import Entry, OpsetRange, Rule, Scalar, Source, TargetError, short_name
from onnxray.text.schema import (
    Parsed,
    ParsedField,
    Section,
    Subsection,
    one_of,
    parse_boolean,
    parse_each,
    reported_at,
    validate,
    with_known_keys,
)
from onnxray.text.suggestions import nearest_hint
from onnxray.text.typed_files import DocumentError

# The letter case of the words that ONNX's attributes take. A rule in another case would match no node.
# Every other word that these attributes take is in lower case.
_WORDS_WITH_CAPITALS = {
    "activations": (
        *("Affine", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "ScaledTanh", "Sigmoid", "Softplus"),
        *("Softsign", "Tanh", "ThresholdedRelu"),
    ),
    "approximate": (),
    "auto_pad": ("NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID"),
    "case_change_action": ("LOWER", "NONE", "UPPER"),
    "coordinate_transformation_mode": (),
    "direction": ("LEFT", "RIGHT"),
    "keep_aspect_ratio_policy": (),
    "mode": ("CRD", "DCR", "IDF", "TF", "TFIDF"),
    "nearest_mode": (),
    "padding_mode": (),
    "reduction": (),
    "round_mode": (),
}


def attribute_word(operator: str, attribute: str, word: Scalar) -> Scalar:
    """Returns `word` as ONNX spells it, or as it is if the attribute takes no fixed set of words."""
    if not isinstance(word, str):
        return word
    if not operator.startswith(f"{DEFAULT_DOMAIN}::") or attribute not in _WORDS_WITH_CAPITALS:
        return word
    spellings = {each.lower(): each for each in _WORDS_WITH_CAPITALS[attribute]}
    return spellings.get(word.lower(), word.lower())


T = TypeVar("T")

_CHECKED_DOMAINS = (DEFAULT_DOMAIN, "ai.onnx.ml", "com.microsoft")
_LARGEST_COUNT = 1_000_000
_OPERATOR = re.compile(r"(?:([\w.-]*)::?)?(\w[\w.-]*)")
_INPUT_TESTS = ("must_be", "rank", "all_equal", "at_most", "max_axis", "max_free_axes", "quantized_as")
_ATTRIBUTE_TESTS = ("must_be", "one_of", "all_equal")
_NODE_TESTS = (
    *("max_inputs", "max_outputs", "follows", "equal_branch_ranks", "typed_body", "no_value_info"),
    *("bounds", "product", "usual_rounding", "axis_count", "last_axis", "no_broadcast", "same_type"),
    "without",
)
# A report records what these tests ask for only of some operators.
_OPERATORS_OF_TEST = {
    "follows": FUSABLE_OPERATORS,
    "max_free_axes": COUNTING_FREE_AXES,
    "no_value_info": NOTING_VALUE_INFO,
    "bounds": ("Clip",),
    "product": MULTIPLYING,
    "usual_rounding": ROUNDING,
    "axis_count": COUNTING_AXES,
    "no_broadcast": BROADCASTING,
    "same_type": ("Cast",),
}
_CONSTANT_ATTRIBUTES = ("value_float", "value_floats", "value_int", "value_ints")
_ATTRIBUTE_STATES = ("absent", "present", "positive")
_INPUT_STATES = (
    "constant",
    "static_shape",
    *_ATTRIBUTE_STATES,
    "non_empty",
    "per_tensor",
    "unquantized",
)

# The operator whose entries are being read. It decides which attributes and type parameters are valid.
_operator: ContextVar[str] = ContextVar("operator")


def read_fields(definition: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that a definition gives, each checked and in the type that `Target` has for it."""
    try:
        fields: dict[str, Any] = validate(_TARGET, definition, "The target")
    except DocumentError as error:
        raise TargetError(str(error)) from None
    return fields


def parse_operator_key(name: str) -> str:
    """Returns the name as "domain::op_type". Names in a team's own domain are taken as they are."""
    parts = _OPERATOR.fullmatch(name)
    if parts is None or len(name) > 200:
        _expected("an operator such as Conv or com.microsoft::Gelu", name)
    key = f"{parts[1] or DEFAULT_DOMAIN}::{parts[2]}"
    known = known_operators()
    in_standard_domain = f"{_domain(parts[1] or DEFAULT_DOMAIN)}::{parts[2]}"
    if in_standard_domain in known:
        return in_standard_domain
    if parts[1] and parts[1] not in _CHECKED_DOMAINS:
        return key
    elsewhere = sorted(other for other in known if other.endswith(f"::{parts[2]}"))
    hint = nearest_hint(short_name(key), [short_name(other) for other in elsewhere or known])
    raise ValueError(f'unknown operator "{name}".{hint} Write a custom one as your.domain::Name.')


def _domain(name: str) -> str:
    """Returns a well-known domain in its own letter case, and any other as it is."""
    return name.lower() if name.lower() in _CHECKED_DOMAINS else name


def _expected(what: str, value: object) -> NoReturn:
    raise ValueError(f"expected {what}, not {json.dumps(value, ensure_ascii=False)[:60]}.")


def _items(value: object) -> list[Any]:
    """Returns the items of a list. A single value stands for a list of one."""
    return [item for item in value if item is not None] if isinstance(value, list) else [value]


def _each(parse: Callable[[Any], T], value: object, *, may_be_empty: bool = True) -> tuple[T, ...]:
    if not may_be_empty and not _items(value):
        _expected("at least one value", value)
    return tuple(parse_each(_items(value), parse))


def _count(value: Any, least: int = 0, why: str = "") -> int:
    is_whole = isinstance(value, int | float) and not isinstance(value, bool) and not value % 1
    if not is_whole or not least <= value <= _LARGEST_COUNT:
        _expected(f"a whole number from {least:,} up to {_LARGEST_COUNT:,}{why}", value)
    return int(value)


_large_count = partial(_count, least=LARGEST_UNRECORDED, why=" (a report records nothing smaller)")


def _share(value: Any) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 <= value <= 1:
        _expected("a number from 0 to 1", value)
    return float(value)


def _text(value: object) -> str:
    """Reads free text, which keeps its typography, unlike a name or a fixed word."""
    if not isinstance(value, str | int | float) or isinstance(value, bool) or len(str(value)) > 500:
        _expected("text of up to 500 characters", value)
    return str(value)


def _scalar(value: object) -> Scalar:
    if not isinstance(value, int | float | str):
        _expected("a number or a word", value)
    return int(value) if isinstance(value, bool) else value


def _opset_range(value: object) -> OpsetRange:
    if not isinstance(value, list) or len(value) != 2:
        _expected("[lowest, highest], such as [11, 17] or [11, null]", value)
    low, high = (None if end is None else _count(end) for end in value)
    if low is not None and high is not None and low > high:
        _expected("the lower opset first", value)
    return low, high


def _bounds(value: Any) -> tuple[float | None, float | None]:
    is_pair = isinstance(value, list) and len(value) == 2
    if not is_pair or not all(end is None or isinstance(end, int | float) for end in value):
        _expected("pairs of bounds, such as [[0, 6], [0, null]]", value)
    return value[0], value[1]


def _domain_opsets(value: object) -> dict[str, int]:
    if not isinstance(value, Mapping):
        _expected('lines of "domain: opset"', value)
    return {_domain(name): _count(opset) for name, opset in value.items() if opset is not None}


def _dtypes(value: object, *, may_be_empty: bool = False) -> frozenset[str]:
    texts = _each(str, value, may_be_empty=may_be_empty)
    spellings = [each for text in texts for each in ([text] if "(" in text else text.split(","))]
    return frozenset(canonical_type(each) or one_of(DTYPES, "type", each.strip()) for each in spellings)


def _entry_types(value: object) -> frozenset[str] | dict[str, frozenset[str]]:
    if not isinstance(value, Mapping):
        return _dtypes(value)
    signature = operator_table().get(_operator.get())
    if signature is None:
        raise ValueError("this operator has no known type parameters. List the types of input 0.")
    by_parameter = {}
    for name, dtypes in with_known_keys(value, signature.type_parameters, "type parameter").items():
        with reported_at(name):
            by_parameter[name] = _dtypes(dtypes)
    return by_parameter


def _operators(value: object) -> list[str]:
    """Reads a list of names, or text that holds them between commas, semicolons, spaces or lines."""
    keys = []
    for item in _items(value):
        if not isinstance(item, str):
            _expected("the name of an operator", item)
        keys += [parse_operator_key(name) for name in re.split(r"[\s,;]+", item) if name]
    return keys


def _followed_operators(value: object) -> tuple[str, ...]:
    if not _items(value):
        _expected("at least one value", value)
    return tuple(map(short_name, _operators(value)))


def _attribute(value: object) -> str:
    name, signature = _text(value), operator_table().get(_operator.get())
    return one_of(signature.attributes, "attribute", name) if signature else name


def _rule(**given: Any) -> Rule:
    """Checks that the fields make one test of one subject, and gives an attribute's words ONNX's spelling."""
    operator = _operator.get()
    subject = next((name for name in ("input", "attribute") if name in given), None)
    allowed = {"input": _INPUT_TESTS, "attribute": _ATTRIBUTE_TESTS, None: _NODE_TESTS}[subject]
    tests = [name for name in given if name != subject]
    if len(tests) != 1 or tests[0] not in allowed:
        raise ValueError(
            f"a rule is `input` with one of {', '.join(_INPUT_TESTS)}; `attribute` with one of "
            f"{', '.join(_ATTRIBUTE_TESTS)}; or one of {', '.join(_NODE_TESTS)} alone."
        )
    test, value = tests[0], given[tests[0]]
    if test in _OPERATORS_OF_TEST and short_name(operator) not in _OPERATORS_OF_TEST[test]:
        raise ValueError(f"`{test}` applies only to {', '.join(_OPERATORS_OF_TEST[test])}.")
    if test == "must_be":
        given[test] = one_of(_INPUT_STATES if subject == "input" else _ATTRIBUTE_STATES, "requirement", value)
    elif subject == "attribute":
        spelled = partial(attribute_word, operator, given[subject])
        given[test] = tuple(map(spelled, value)) if test == "one_of" else spelled(value)
    elif test == "all_equal" and value not in (0, 1):
        _expected("0 or 1, the only values of an input that a report records", value)
    return Rule(**given)


def _misplaced(remedy: str) -> Parsed:
    def refuse(_: object) -> NoReturn:
        raise ValueError(remedy)

    return Parsed(refuse)


def _cpu_target() -> ParsedField:
    return ParsedField(lambda text: one_of([each.id for each in ort_cpu_targets()], "CPU target", text))


class _Fields(Section):
    key_noun = "field"


class _RuleSection(_Fields):
    record = _rule

    input = Parsed(_count)
    attribute = Parsed(_attribute)
    must_be = Parsed(_text)
    rank = Parsed(partial(_each, _count, may_be_empty=False))
    all_equal = Parsed(_scalar)
    one_of = Parsed(partial(_each, _scalar, may_be_empty=False))
    at_most = Parsed(_large_count)
    max_axis = Parsed(_large_count)
    max_free_axes = Parsed(partial(_count, least=1, why=" (for none, write `must_be: static_shape`)"))
    quantized_as = Parsed(_dtypes)
    max_inputs = Parsed(_count)
    max_outputs = Parsed(_count)
    axis_count = Parsed(partial(_each, _count, may_be_empty=False))
    last_axis = ParsedField(parse_boolean)
    same_type = ParsedField(parse_boolean)
    no_broadcast = ParsedField(parse_boolean)
    follows = Parsed(_followed_operators)
    equal_branch_ranks = ParsedField(parse_boolean)
    typed_body = ParsedField(parse_boolean)
    no_value_info = ParsedField(parse_boolean)
    usual_rounding = ParsedField(parse_boolean)
    without = ParsedField(lambda text: one_of(get_args(Trait), "trait", text))
    bounds = Parsed(partial(_each, _bounds, may_be_empty=False))
    product = Parsed(
        partial(_each, lambda value: one_of(get_args(Product), "product", _text(value)), may_be_empty=False)
    )


_rules = partial(_each, _RuleSection().load)


class _SupportSection(_Fields):
    """An entry under `ops`."""

    record = Entry

    opsets = Parsed(_opset_range)
    types = Parsed(_entry_types)
    rules = Parsed(_rules)
    caveat = Parsed(lambda value: _text(value).rstrip("."))
    unless = _misplaced("`unless` belongs under `failures`. Under `ops`, add another entry.")
    certain_for = _misplaced("`certain_for` belongs directly in an entry under `failures`.")
    advice = _misplaced("`advice` belongs directly in an entry under `failures`.")
    doubt = _misplaced("`doubt` belongs directly in an entry under `failures`.")
    failed_share = _misplaced("`failed_share` belongs directly in an entry under `failures`.")
    wrong_answer = _misplaced("`wrong_answer` belongs directly in an entry under `failures`.")
    fatal = _misplaced("`fatal` belongs directly in an entry under `failures`.")


class _CertainSection(_SupportSection):
    unless = Parsed(_rules)


class _FailureSection(_CertainSection):
    certain_for = Subsection(_CertainSection())
    advice = Parsed(lambda value: _text(value).rstrip(".") + ".")
    doubt = Parsed(lambda value: _text(value).rstrip("."))
    failed_share = Parsed(_share)
    wrong_answer = ParsedField(parse_boolean)
    fatal = ParsedField(parse_boolean)


def _entries_by_operator(section: Section, value: object) -> dict[str, tuple[Entry, ...]]:
    by_operator: dict[str, tuple[Entry, ...]] = {}
    for item in _items(value):
        if not isinstance(item, Mapping):
            for key in _operators(item):
                by_operator.setdefault(key, (Entry(),))
            continue
        for name, entries in item.items():
            key = parse_operator_key(name)
            if key in by_operator:
                raise ValueError(f"{name} is given twice. List its entries under one name.")
            _operator.set(key)
            with reported_at(name):
                if entries is False or entries == []:
                    raise ValueError("to take an operator away, leave it out or list it under `remove`.")
                is_bare = entries is None or entries is True
                by_operator[key] = (Entry(),) if is_bare else _each(section.load, entries)
    return by_operator


class _SourceSection(_Fields):
    record = Source

    repo = Parsed(_text)
    path = Parsed(_text)
    commit = Parsed(_text)
    package = Parsed(_text)


class _TargetSection(_Fields):
    record = dict
    ignored = ("id", "coverage", "operator_count")

    title = Parsed(_text)
    kind = ParsedField(partial(one_of, get_args(TargetKind), "kind"))
    version = Parsed(_text)
    basis = ParsedField(partial(one_of, get_args(Basis), "basis"))
    source = Subsection(_SourceSection())
    extends = ParsedField(lambda text: one_of(builtin_targets(), "built-in target", text))
    caveats = Parsed(partial(_each, _text))
    onnx_runtime = ParsedField(parse_boolean)
    fallback = _cpu_target()
    max_ir_version = Parsed(_count)
    opset_range = Parsed(_opset_range)
    tested_opset_range = Parsed(_opset_range)
    max_domain_opsets = Parsed(_domain_opsets)
    dynamic_shapes = ParsedField(parse_boolean)
    max_rank = Parsed(_count)
    max_int64_edge_rank = Parsed(_count)
    subgraphs = ParsedField(parse_boolean)
    local_functions = ParsedField(parse_boolean)
    slices_shapes = ParsedField(parse_boolean)
    folds_vectors = ParsedField(parse_boolean)
    folds_constants = ParsedField(parse_boolean)
    folds_only = Parsed(lambda value: frozenset(_operators(value)))
    converter_runtime = _cpu_target()
    complete = ParsedField(parse_boolean)
    exact_types = ParsedField(parse_boolean)
    refused_types = Parsed(partial(_dtypes, may_be_empty=True))
    refused_constant_types = Parsed(partial(_dtypes, may_be_empty=True))
    refused_constant_attributes = Parsed(
        lambda value: frozenset(
            _each(lambda name: one_of(_CONSTANT_ATTRIBUTES, "attribute", _text(name)), value)
        )
    )
    refused_input_types = Parsed(partial(_dtypes, may_be_empty=True))
    refused_output_types = Parsed(partial(_dtypes, may_be_empty=True))
    max_axis = Parsed(_large_count)
    probes = Parsed(_count)
    qdq_units = ParsedField(parse_boolean)
    qdq_ops = Parsed(lambda value: frozenset(_operators(value)))
    edge_quantizers = ParsedField(parse_boolean)
    narrows_float64 = ParsedField(parse_boolean)
    lone_quantizers = ParsedField(parse_boolean)
    needs_partition_input = ParsedField(parse_boolean)
    patterns = Parsed(
        lambda value: frozenset(_each(lambda name: one_of(get_args(Pattern), "pattern", _text(name)), value))
    )
    remove = Parsed(lambda value: frozenset(_operators(value)))
    failures = Parsed(partial(_entries_by_operator, _FailureSection()))
    ops = Parsed(partial(_entries_by_operator, _SupportSection()))


_TARGET = _TargetSection()
