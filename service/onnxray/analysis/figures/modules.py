"""The source model's modules: which one each node and weight came from, their tree, and the blocks that repeat."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from onnxray.analysis.reading.attributes import bounded
from onnxray.analysis.reading.payloads import Stored
from onnxray.analysis.tracing.trace import Step, Trace
from onnxray.report.graph import Node, StoredTensor, lineage
from onnxray.report.structure import Estimator, Module, OddBlock, RepeatedBlock
from onnxray.text.cleaning import clean_text

_DEEPEST = 24
DYNAMO_SCOPES = "pkg.torch.onnx.name_scopes"
_NO_SCOPE = "_empty_nn_module_stack_from_metadata_hook"  # On nodes that the exporter itself adds.
_REPEAT = re.compile(r"(?<=[^/])_\d+(?=/|$)")
_BETWEEN_LEVELS = re.compile(r"\.(?!\d+(?:\.|$))")
_QUOTED = re.compile(r"'([^']*)'")
_WEIGHT_NAME = re.compile(r"(?:[A-Za-z_][\w-]*\.|(?<=\.)\d+\.)+[A-Za-z_]\w*")
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_MOST_BLOCKS = 200
# Exporters share these between blocks, so the first block has them and the others do not.
PLUMBING = frozenset(
    {"Constant", "Identity", "Shape", "Unsqueeze", "Squeeze", "Reshape", "DynamicQuantizeLinear"}
)


def assign_modules(trace: Trace, tensors: Sequence[Stored]) -> None:
    steps = trace.steps[: trace.listed]
    paths: dict[str, str] = {}
    modules = [_own_scope(step, paths) for step in steps]
    _merge_repeated_calls(steps, modules, tensors)
    for stored in tensors:
        record = stored.record
        if record.owner is not None and modules[record.owner] is None and record.kind == "initializer":
            modules[record.owner] = _weight_scope(record.name)
    if any(modules) and None in modules:
        _fill_from_neighbours(steps, modules)
    for step, module in zip(trace.steps, modules + [None] * (len(trace.steps) - trace.listed), strict=True):
        parent = trace.graphs[step.node.graph].record.parent
        step.node.module = module or ("" if parent is None else trace.steps[parent].node.module)
    for stored in tensors:
        record = stored.record
        if record.owner is not None:
            record.module = trace.steps[record.owner].node.module
        elif record.kind == "initializer" or "/" in record.name:
            record.module = _weight_scope(record.name) or ""
        # Otherwise the name is a Constant's output, such as a merged decoder's `present.0.encoder.key`.


def _own_scope(step: Step, paths: dict[str, str]) -> str | None:
    """None if the node does not say. `paths` holds the scopes already worked out."""
    name = step.node.name
    if "/" in name:
        # TorchScript writes /encoder/layer.0/MatMul; TensorFlow model/dense/MatMul, fused names joined by ";".
        scope = name.partition(";")[0].rpartition("/")[0]
        if scope not in paths:
            paths[scope] = _joined(scope.split("/"))
        return paths[scope]
    for entry in step.source.proto.metadata_props[:]:
        if entry.key == DYNAMO_SCOPES:
            # "['', 'encoder', 'encoder.layer.0', 'linear']": the last one names the call, not a module.
            scopes, _, call = clean_text(entry.value).rpartition(",")
            if _NO_SCOPE in scopes:
                return None
            if "batch_norm" in call and step.node.op_type != "BatchNormalization":
                scopes = _before_fusion(scopes, step)
            if scopes not in paths:
                paths[scopes] = _joined([_own_name(each) for each in _QUOTED.findall(scopes)])
            return paths[scopes]
    return None


def _merge_repeated_calls(steps: list[Step], modules: list[str | None], tensors: Sequence[Stored]) -> None:
    """TorchScript names the second call of `relu` `relu_1`. A module of that name would have weights of its own."""
    paths = {
        module for step, module in zip(steps, modules, strict=True) if module and step.node.name[:1] == "/"
    }
    if not any(_REPEAT.search(path) for path in paths):
        return
    owners = {
        each.record.owner for each in tensors if each.record.kind == "initializer" and each.elements > 1
    }
    present = {level for path in paths for level in lineage(path)}
    weighted = {level for owner in owners if owner is not None for level in lineage(modules[owner] or "")}
    merged = {"": ""}
    for path in sorted(present - {""}):  # Parents first.
        parent, _, name = path.rpartition("/")
        first_call = _REPEAT.sub("", name)
        is_repeat = path not in weighted and _joined([merged[parent], first_call]) in present
        merged[path] = _joined([merged[parent], first_call if is_repeat else name])
    modules[:] = [module and merged.get(module, module) for module in modules]


def _before_fusion(scopes: str, step: Step) -> str:
    """A layer with a batch norm folded in carries the norm's scope, but its weight still names the layer."""
    layer, _, last = step.node.inputs[1].name.rpartition(".") if len(step.node.inputs) > 1 else ("", "", "")
    return f"{scopes.rpartition(',')[0]}, '{layer}'" if last == "weight" else scopes


def _own_name(qualified: str) -> str:
    """`encoder.layer.0` gives `layer.0`, as in TorchScript's names, so that both exporters give one tree."""
    return _levels(qualified)[-1].replace("/", ".")


def _levels(dotted: str) -> list[str]:
    return _BETWEEN_LEVELS.split(dotted)


def _weight_scope(name: str) -> str | None:
    if "/" in name:
        return _joined(name.split("/")[:-1]) or None
    if len(name) < 1000 and _WEIGHT_NAME.fullmatch(name):
        return _joined(_levels(name)[:-1])
    return None


def _joined(parts: list[str]) -> str:
    return "/".join([part for part in parts if part][:_DEEPEST])


def _joins_reader(node: Node) -> bool:
    return node.weight_bytes > 1024 or all(value.constant != "never" for value in node.outputs)


def _fill_from_neighbours(steps: list[Step], modules: list[str | None]) -> None:
    """A constant, or a node with unnamed weights, joins its reader; another joins what its neighbours share."""
    after: list[str | None] = [None] * len(steps)
    for step in reversed(steps):
        node = step.node
        if modules[node.id] is None and _joins_reader(node):
            modules[node.id] = after[node.id]
        module = after[node.id] if modules[node.id] is None else modules[node.id]
        for value in node.inputs:
            if value.producer is not None and module is not None:
                after[value.producer] = module
    before: list[str | None] = list(modules)
    for step in steps:
        node = step.node
        if modules[node.id] is None:
            sources = [value.producer for value in node.inputs if value.constant == "never"]
            earlier = [
                before[source] for source in sources if source is not None and before[source] is not None
            ]
            before[node.id] = earlier[-1] if earlier else None
            neighbours = [each.split("/") for each in (before[node.id], after[node.id]) if each is not None]
            shared = takewhile(lambda names: len(set(names)) == 1, zip(*neighbours, strict=False))
            modules[node.id] = "/".join(names[0] for names in shared)


def module_tree(
    nodes: Sequence[Node], tensors: Sequence[StoredTensor], estimators: Sequence[Estimator]
) -> Module:
    root = Module("", "", 0, 0, 0, 0, True, [])
    by_path = {"": root}

    for node in nodes:
        own = by_path.get(node.module) or _add(node.module, by_path)
        own.node_count += 1
        own.macs += node.macs or 0
        own.macs_complete &= node.macs_complete
    for tensor in tensors:
        own = by_path.get(tensor.module) or _add(tensor.module, by_path)
        own.parameter_count += tensor.parameters
        own.weight_bytes += tensor.bytes
    for estimator in estimators:
        by_path[nodes[estimator.node_id].module].parameter_count += estimator.parameters
    for each in reversed(by_path.values()):  # Children come after their parents.
        for child in each.children:
            each.node_count += child.node_count
            each.parameter_count += child.parameter_count
            each.weight_bytes += child.weight_bytes
            each.macs += child.macs
            each.macs_complete &= child.macs_complete
        each.parameter_count, each.weight_bytes = bounded(each.parameter_count), bounded(each.weight_bytes)
        each.macs = bounded(each.macs)
    return root


def _add(path: str, by_path: dict[str, Module]) -> Module:
    parent, _, name = path.rpartition("/")
    siblings = (by_path.get(parent) or _add(parent, by_path)).children
    by_path[path] = Module(name, path, 0, 0, 0, 0, True, [])
    siblings.append(by_path[path])
    return by_path[path]


def repeated_blocks(root: Module, nodes: Sequence[Node]) -> list[RepeatedBlock]:
    """Siblings whose names differ only in a number and that hold much the same operators, largest first."""
    operators: dict[str, set[str]] = defaultdict(set)
    for node in nodes:
        if node.op_type not in PLUMBING and node.outputs and node.outputs[0].constant == "never":
            operators[node.module].add(node.op_type)
    found = sorted(_blocks(root, operators), key=lambda each: -each[0])
    return [block for _, block in found[:_MOST_BLOCKS]]


def _blocks(module: Module, operators: dict[str, set[str]]) -> Iterator[tuple[int, RepeatedBlock]]:
    """Each with its node count. Also adds the children's operators to their parent's."""
    for child in module.children:
        if child.children:
            yield from _blocks(child, operators)
        operators[module.path] |= operators[child.path]
    if len(module.children) < 2:
        return
    families = defaultdict(list)
    for child in module.children:
        name, numbered = _LAST_NUMBER.subn("N", child.name)
        if numbered and operators[child.path]:
            families[name].append(child)
    by_name = {child.name: child for child in module.children if operators[child.path]}
    for name, family in families.items():
        if name.endswith("_N") and name[:-2] in by_name:  # Keras counts dense, dense_1, dense_2.
            family.insert(0, by_name[name[:-2]])
        if len(family) < 2:
            continue
        usual = Counter(frozenset(operators[each.path]) for each in family).most_common(1)[0][0]
        alike = [
            each
            for each in family
            if 2 * len(usual & operators[each.path]) >= len(usual | operators[each.path])
            or (usual < operators[each.path] and len(operators[each.path] - usual) <= 2)
        ]
        if len(alike) > 1:
            pattern, paths = f"{module.path}/{name}".lstrip("/"), [each.path for each in alike]
            block = RepeatedBlock(pattern, len(alike), paths, _odd_ones(paths, operators))
            yield sum(each.node_count for each in alike), block


def _odd_ones(paths: list[str], operators: dict[str, set[str]]) -> list[OddBlock]:
    if len(paths) < 3:
        return []
    holders = Counter(op_type for path in paths for op_type in operators[path])
    # A fused residual sum makes SkipLayerNormalization of every norm but the first.
    lone = {op_type for op_type, count in holders.items() if count == 1 and f"Skip{op_type}" not in holders}
    extras = {path: sorted(operators[path] & lone) for path in paths}
    return [OddBlock(path, extra) for path, extra in extras.items() if extra]


# Find an operator that interrupts a repeated run of nodes, in a model whose names show no blocks.


_REACH = 2  # How many nodes on either side must look alike.
_LEAST_REPEATS = 2


class OddNode(NamedTuple):
    node: Node
    after: Node  # The node whose output it reads.
    repeats: int  # How often the same run occurs without it.


def find_odd_nodes(nodes: Sequence[Node]) -> list[OddNode]:
    """Return the only nodes of their operator that stand where like runs of nodes have nothing."""
    active = [node for node in nodes if node.outputs and node.outputs[0].constant == "never"]
    counts = Counter(node.op_type for node in active)
    lone = [node for node in active if counts[node.op_type] == 1 and node.op_type not in PLUMBING]
    if not lone:
        return []
    surroundings = _Surroundings(nodes, active)
    found = []
    for node in lone:
        sources = surroundings.sources(node.id)
        if len(sources) != 1 or not surroundings.readers[node.id]:
            continue
        source = nodes[sources[0]]
        place = surroundings.before(source.id, _REACH), surroundings.after(node.id, _REACH)
        repeats = sum(
            (surroundings.before(other.id, _REACH), surroundings.after(other.id, _REACH)) == place
            for other in active
            if other.op_type == source.op_type
        )
        if repeats >= _LEAST_REPEATS:
            found.append(OddNode(node, source, repeats))
    return found


class _Surroundings:
    """Hashes of the operators and shapes that lead up to a node, and of those that follow it."""

    def __init__(self, nodes: Sequence[Node], active: list[Node]) -> None:
        self._nodes = nodes
        self.readers: dict[int, list[int]] = defaultdict(list)
        for node in active:
            for source in self.sources(node.id):
                self.readers[source].append(node.id)
        self.before = cache(self._before)
        self.after = cache(self._after)

    def sources(self, node_id: int) -> list[int]:
        inputs = self._nodes[node_id].inputs
        return [
            value.producer for value in inputs if value.constant == "never" and value.producer is not None
        ]

    def _own(self, node_id: int) -> int:
        node = self._nodes[node_id]
        return hash((node.op_type, *(tuple(value.shape or ()) for value in node.inputs)))

    def _before(self, node_id: int, reach: int) -> int:
        sources = self.sources(node_id) if reach > 1 else []
        return hash((self._own(node_id), *(self.before(source, reach - 1) for source in sources)))

    def _after(self, node_id: int, reach: int) -> int:
        readers = self.readers[node_id] if reach else []
        return hash(tuple(sorted((self._own(reader), self.after(reader, reach - 1)) for reader in readers)))
