"""Put a graph's nodes in execution order."""

import heapq
from collections import defaultdict
from typing import NamedTuple

from onnxray.analysis.reading.source import SourceNode


class Ordering(NamedTuple):
    nodes: list[SourceNode]
    unsorted: list[SourceNode]
    cyclic: list[SourceNode]  # In or behind a cycle; they come last in `nodes`.
    free_names: tuple[str, ...]


def order_nodes(nodes: list[SourceNode], given: set[str], outputs: list[str]) -> Ordering:
    """Keeps the file's order as far as it is valid. `given` are the graph's inputs and initializers."""
    defined = given | {""}
    early: list[tuple[SourceNode, str]] = []
    for node in nodes:
        if not defined.issuperset(node.inputs) or node.captured:
            early += [(node, name) for name in (*node.inputs, *node.captured) if name not in defined]
        defined.update(node.outputs)
    read = [*(name for _, name in early), *outputs]
    free_names = tuple(dict.fromkeys(name for name in read if name not in defined))
    unsorted = list({id(node): node for node, name in early if name in defined}.values())
    if not unsorted:
        return Ordering(nodes, [], [], free_names)

    produced = defined - given - {""}
    readers = defaultdict(list)
    waiting = []
    for index, node in enumerate(nodes):
        needs = produced.intersection((*node.inputs, *node.captured))
        waiting.append(len(needs))
        for name in needs:
            readers[name].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        node = nodes[heapq.heappop(ready)]
        ordered.append(node)
        for name in node.outputs:
            for reader in readers.pop(name, ()):
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, reader)
    cyclic = [node for node, count in zip(nodes, waiting, strict=True) if count]
    return Ordering(ordered + cyclic, [] if cyclic else unsorted, cyclic, free_names)
