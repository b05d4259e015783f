"""How a check is registered and what it yields."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from onnxray.analysis.facts import Facts
from onnxray.analysis.tracing.trace import Step
from onnxray.report.findings import Place
from onnxray.report.graph import StoredTensor
from onnxray.text.units import first_few, plural

MOST_QUOTED = 3


class Found(NamedTuple):
    """One cause, with every place where it shows."""

    message: str
    advice: str
    places: list[Place]
    dtypes: tuple[str | None, str | None] | None = None
    named: Sequence[Place] = ()  # Those of the places that the message names.


Check = Callable[[Facts], Iterator[Found]]
CHECKS: dict[str, Check] = {}


def check(code: str) -> Callable[[Check], Check]:
    def register(function: Check) -> Check:
        CHECKS[code] = function
        return function

    return register


def at_node(step: Step) -> Place:
    node = step.node
    return Place(node.name or f"{node.op_type} #{node.id}", node_id=node.id)


def at_tensor(tensor: StoredTensor) -> Place:
    return Place(tensor.name, node_id=tensor.owner, tensor_id=tensor.id)


def grouped(statement: str, noun: str, places: Sequence[Place], advice: str) -> Iterator[Found]:
    """Nothing without places; else the statement, its "{}" filled with "3 nodes", and the first of their names."""
    if places:
        counted = statement.replace("{}", plural(len(places), noun), 1)
        message = f"{counted}: {quoted(place.name for place in places)}."
        yield Found(message, advice, list(places), named=places[:MOST_QUOTED])


def quoted(names: Iterable[str], most: int = MOST_QUOTED) -> str:
    return first_few([f"'{shortened(name)}'" for name in dict.fromkeys(names)], most)


def shortened(text: str, most: int = 120) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"
