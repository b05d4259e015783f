"""The partitions that a delegate makes of a graph, and the nodes that cut them.

Give each node a level: the highest of its producers', raised by one where the device changes. The CPU has the
even levels. That is the count at which ONNX Runtime's greedy partitioner arrives.
"""

from collections.abc import Collection, Sequence

from onnxray.report import Report
from onnxray.report.graph import Graph, Value

_NO_SOURCES: tuple[int, ...] = ()
ADDED_GATHER = -1  # Stands for the use of the Gather that ONNX Runtime puts after a `permuted` Shape.


class Flow:
    """The nodes that a target sees, in execution order, with local functions inlined."""

    def __init__(self, report: Report, seen: Collection[int], constant: Collection[int]) -> None:
        """`seen` and `constant` are uses. Nodes that are neither pass their inputs on."""
        self._all_nodes = report.nodes + report.function_nodes
        self._use_by_node = report.operator_uses.by_node
        self._permuted = {index for index in seen if report.operator_uses.uses[index].permuted}
        self._seen = seen
        self._constant = constant
        self._children = report.graphs_by_parent()
        # For each node in the flow: its id, its use, and the positions of the nodes that it reads.
        self._ids: list[int] = []
        self._uses: list[int] = []
        self._sources: list[tuple[int, ...]] = []
        # The positions that a node's outputs come from, by its id. A call has them for each output.
        self._by_node = [_NO_SOURCES] * len(self._all_nodes)
        self._by_call: dict[int, list[tuple[int, ...]]] = {}
        self._walk(report.graphs[0], _NO_SOURCES)
        self._levels: dict[frozenset[int], list[int]] = {}  # Delegates often refuse the same uses.

    def partition_count(self, on_cpu: frozenset[int]) -> int:
        """Returns how many partitions there are if the uses in `on_cpu` fall back and all others are accelerated."""
        return (max(self._levels_with(on_cpu), default=0) + 1) // 2

    def cuts(self, on_cpu: frozenset[int]) -> list[int]:
        """Returns the ids of the CPU's nodes that both follow and lead to an accelerated one."""
        levels = self._levels_with(on_cpu)
        leads_on = [False] * len(levels)
        cuts = []
        for position in range(len(levels) - 1, -1, -1):
            level = levels[position]
            is_accelerated = level % 2
            if is_accelerated or leads_on[position]:
                for source in self._sources[position]:
                    leads_on[source] = True
                if level and not is_accelerated:
                    cuts.append(self._ids[position])
        return sorted(set(cuts))

    def levels(self, on_cpu: frozenset[int]) -> dict[int, int]:
        """Returns each node's level, by its id. The nodes of one odd level are one partition."""
        return dict(zip(reversed(self._ids), reversed(self._levels_with(on_cpu)), strict=True))

    def reads_level_zero(self, on_cpu: frozenset[int]) -> bool:
        """Whether an accelerated node reads what the CPU computes before the first partition."""
        levels = self._levels_with(on_cpu)
        accelerated = (sources for sources, level in zip(self._sources, levels, strict=True) if level % 2)
        return any(levels[source] == 0 for sources in accelerated for source in sources)

    def _levels_with(self, on_cpu: frozenset[int]) -> list[int]:
        if on_cpu in self._levels:
            return self._levels[on_cpu]
        levels = self._levels[on_cpu] = []
        for use, sources in zip(self._uses, self._sources, strict=True):
            level = 0
            for source in sources:
                if levels[source] > level:
                    level = levels[source]
            follows_cpu = level % 2 == 0
            levels.append(level if follows_cpu == (use in on_cpu) else level + 1)
        return levels

    def _walk(self, graph: Graph, entry: tuple[int, ...]) -> None:
        for node_id in graph.nodes:
            use = self._use_by_node[node_id]
            if use in self._constant:
                continue
            children = self._children.get(node_id, ())
            if children and children[0].kind == "function":
                self._walk(children[0], entry)
                self._by_call[node_id] = [self._positions([output]) for output in children[0].outputs]
                continue
            sources = entry + self._positions(self._all_nodes[node_id].inputs)
            if use in self._seen:
                sources = self._add(node_id, use, sources)
                if use in self._permuted:
                    sources = self._add(node_id, ADDED_GATHER, sources)
            elif len(sources) > 1:
                sources = tuple(set(sources))
            results = sources
            for child in children:
                self._walk(child, sources)
                results += self._positions(child.outputs)
            self._by_node[node_id] = results

    def _add(self, node_id: int, use: int, sources: tuple[int, ...]) -> tuple[int]:
        self._ids.append(node_id)
        self._uses.append(use)
        self._sources.append(sources)
        return (len(self._ids) - 1,)

    def _positions(self, values: Sequence[Value]) -> tuple[int, ...]:
        """Returns the positions in the flow of the nodes that the values come from."""
        positions: list[int] = []
        for value in values:
            producer = value.producer
            if producer is None:
                continue
            if producer not in self._by_call:
                positions += self._by_node[producer]
            elif value.slot is not None:
                for results in self._by_call[producer][value.slot : value.slot + 1]:
                    positions += results
        return tuple(positions)
