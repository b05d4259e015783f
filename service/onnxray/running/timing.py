"""Latency, time by node, and the MACs of a real inference."""

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from onnx import AttributeProto

from onnxray.analysis import analyze_files
from onnxray.analysis.operators.costs import COST_RULES, has_uncounted_work
from onnxray.analysis.operators.known import BROKEN_NODE_ERRORS, Call, InvalidNodeError, tensor
from onnxray.analysis.reading.source import Attribute
from onnxray.report.graph import Node, lineage
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import GroupTime, Latency, NodeTime, Profile, Ratio
from onnxray.running.findings import bounded
from onnxray.running.inputs.trials import Trial
from onnxray.running.node_names import NodeNames, node_label
from onnxray.running.runtimes.base import Feed, LoadOptions, NodeEvent, RuntimeFailure
from onnxray.running.session.client import RemoteSession, RuntimeProcess
from onnxray.running.session.staging import StagedModel

_MOST_THREADS = 4
_LATENCY_SECONDS = 1.0
_FIRST_SHARE = 0.25  # Of that time. The rest is spent only if the median is not yet clear.
_FEWEST_TIMES, _USUAL_TIMES, _MOST_TIMES = 5, 30, 200
_BUSY_WAITING_SHARE = 0.1
_IDLE_TIMES = 3

_SHORTEST_TURN_SECONDS = 0.002
_RATIO_SECONDS = 4.0
_FEWEST_PAIRS, _USUAL_PAIRS, _MOST_PAIRS = 6, 20, 400
_PAIRS_WHEN_BUSY = 40
_LARGE_CHANGE, _PAIRS_FOR_A_LARGE_CHANGE = 1.2, 8  # The interval must be as narrow as with more pairs.
_LOOKS = (8, 16, 32, 64, 128)  # Pairs. Each look at an unfinished ratio is another chance to be misled.
_NARROW_ENOUGH = 0.02  # An interval's width, as a share of its low end.
# Two sessions of one model differ by about this much for good, as their memory lies differently.
_SESSION_BIAS = 1.03
_SHARE_OF_CHANGE = 0.1


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def measure_latency(process: RuntimeProcess, session: RemoteSession, feed: Feed) -> Iterator[Latency]:
    """Yields the wall times of a session that is warm, ever more exactly. A slow model is run only a few times."""
    seconds_left, threads = process.seconds_left(), session.facts().threads

    def summarised(times: list[float], is_busy: bool | None) -> Latency:
        p90 = sorted(times)[math.ceil(0.9 * len(times)) - 1]
        figures = (statistics.median(times), p90, session.load_seconds)
        median, p90, load = (round(1000 * seconds, 4) for seconds in figures)
        return Latency(median, p90, load, threads, is_busy)

    affordable = int(min(seconds_left / 6, 10) / max(session.last_seconds, 1e-6))
    if not affordable:
        yield summarised([session.last_seconds], None)
        return
    session.prepare(feed)
    waited_before, start = process.seconds_waited_for_cores(), time.monotonic()
    for times in _wall_times(
        session, min(_LATENCY_SECONDS, seconds_left / 6), min(_FEWEST_TIMES, affordable)
    ):
        elapsed, waited = time.monotonic() - start, process.seconds_waited_for_cores()
        is_busy = None
        if waited is not None and waited_before is not None:
            is_busy = waited - waited_before > _BUSY_WAITING_SHARE * elapsed
        yield summarised(times, is_busy)


def _wall_times(session: RemoteSession, seconds: float, fewest: int) -> Iterator[list[float]]:
    times = session.wall_times(_FIRST_SHARE * seconds, fewest, _MOST_TIMES)
    yield times
    if len(times) >= _USUAL_TIMES:
        low, high = median_interval(times)
        if high <= low * (1 + _NARROW_ENOUGH):
            return
    yield times + session.wall_times(seconds - sum(times), 0, _MOST_TIMES - len(times))


def least_idle_milliseconds(one_thread: RemoteSession, feed: Feed, threads: int) -> float:
    """Returns the CPU time of an inference on one thread, shared perfectly among `threads`.

    Threads that wait for each other make a busy machine many times slower, but one thread's CPU time hardly
    changes. So this is about the least that the latency can be on the same machine when it is idle.
    """
    one_thread.prepare(feed)
    fastest = min(one_thread.cpu_time(1) for _ in range(_IDLE_TIMES))
    return round(1000 * fastest / threads, 4)


def profile_in_cpu_time(model: StagedModel, feed: Feed) -> Profile | None:
    """Returns a profile on one thread, which other work on the machine does not distort.

    With several threads, a node is charged for the time that any of them waits for a core.
    """
    with model.load(LoadOptions(threads=1, profile=True)) as session:
        for _ in range(_IDLE_TIMES):
            session.run(feed)
        return build_profile(session.end_profile(), model.names)


def measure_ratio(
    head: RemoteSession,
    base: RemoteSession,
    seconds_left: float,
    settles: Callable[[Ratio], bool] = lambda _: False,
) -> Ratio:
    """Returns head over base in CPU time, for two prepared sessions that each use one thread.

    They take turns, so whatever else the machine does weighs on both alike. An accelerator is timed by the
    wall clock. The value is the median of the pairs' ratios, and the interval is the median's by the sign test,
    which assumes no distribution. It stops early at a ratio that `settles` the caller's question.
    """
    start = time.monotonic()
    if (head.last_seconds + base.last_seconds) * (_FEWEST_PAIRS + 1) > seconds_left / 2:
        raise RuntimeFailure(
            "The models are too slow to be run often enough in the time left.", "unsupported"
        )
    slower = max(head.cpu_time(1), base.cpu_time(1), 1e-6)
    count = math.ceil(_SHORTEST_TURN_SECONDS / slower)
    ratios: list[float] = []
    cpu_seconds = 0.0
    while True:
        # Each goes first as often as second.
        head_first, base_second = head.cpu_time(count), base.cpu_time(count)
        base_first, head_second = base.cpu_time(count), head.cpu_time(count)
        ratios += [_divided(head_first, base_second), _divided(head_second, base_first)]
        cpu_seconds += head_first + base_second + base_first + head_second
        if len(ratios) < _FEWEST_PAIRS:
            continue
        low, high = median_interval(ratios)
        is_large = low > _LARGE_CHANGE or high < 1 / _LARGE_CHANGE
        fewest = _PAIRS_FOR_A_LARGE_CHANGE if is_large else _USUAL_PAIRS
        is_narrow = len(ratios) >= fewest and high / low - 1 < needed_width(statistics.median(ratios))
        # A busy machine gets longer, as it needs the pairs most.
        elapsed = time.monotonic() - start
        has_enough = len(ratios) >= _PAIRS_WHEN_BUSY or cpu_seconds > _RATIO_SECONDS
        is_late = (elapsed > _RATIO_SECONDS and has_enough) or elapsed > seconds_left / 3
        figures = (statistics.median(ratios), low / _SESSION_BIAS, high * _SESSION_BIAS)
        ratio = Ratio(*(float(f"{figure:.4g}") for figure in figures))
        if is_narrow or is_late or len(ratios) >= _MOST_PAIRS or (len(ratios) in _LOOKS and settles(ratio)):
            return ratio


def needed_width(ratio: float) -> float:
    """Returns how wide a ratio's interval may stay, as a share of its low end.

    A large change needs less precision than a small one, but the width never exceeds what the sessions' bias adds.
    """
    return min(max(_SHARE_OF_CHANGE * abs(math.log(ratio)), _NARROW_ENOUGH), _SESSION_BIAS**2 - 1)


def median_interval(numbers: list[float]) -> tuple[float, float]:
    """Returns the narrowest pair of order statistics that holds the median with at least 95% confidence."""
    count, ordered = len(numbers), sorted(numbers)
    left_out, tail = 0, 1
    while (tail + math.comb(count, left_out + 1)) / 2**count <= 0.025:
        left_out += 1
        tail += math.comb(count, left_out)
    return ordered[left_out], ordered[-1 - left_out]


def _divided(head: float, base: float) -> float:
    return max(head, 1e-9) / max(base, 1e-9)


# Add a runtime's events up by node, operator and module.


_MOST_ROWS = 5000  # In each list. The total and the groups still count every node.


def build_profile(events: list[NodeEvent], names: NodeNames) -> Profile | None:
    """The operators are those that ran, so a fused node has the runtime's own, such as FusedConv."""
    if not events:
        return None
    microseconds: dict[tuple[str, str], float] = defaultdict(float)
    for event in events:
        microseconds[event.name, event.op_type] += event.microseconds
    rows = []
    for (name, op_type), total in microseconds.items():
        node = names.find(name, op_type)
        if node:
            rows.append(NodeTime(node.id, node_label(node), bounded(op_type), node.module, total / 1000))
        else:
            rows.append(
                NodeTime(None, bounded(names.without_given(name)), bounded(op_type), "", total / 1000)
            )
    rows.sort(key=lambda row: -row.milliseconds)
    return Profile(
        total_ms=sum(microseconds.values()) / 1000,
        nodes=rows[:_MOST_ROWS],
        operators=_grouped(rows, lambda row: [row.op_type]),
        modules=_grouped(rows, lambda row: lineage(row.module)[1:]),
    )


def _grouped(rows: list[NodeTime], groups_of: Callable[[NodeTime], list[str]]) -> list[GroupTime]:
    times: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        for name in groups_of(row):
            times[name].append(row.milliseconds)
    groups = [GroupTime(name, len(each), round(sum(each), 3)) for name, each in times.items()]
    return sorted(groups, key=lambda group: -group.milliseconds)[:_MOST_ROWS]


# The multiply-accumulates of one real inference.


_SECONDS_TO_TRACE_A_NODE = 1e-3  # Generous: a trace cannot be interrupted.


def count_macs(model: StagedModel, trial: Trial) -> int | None:
    """Counts from the graph where sizes settle it, and from the shapes of a real inference where data does."""
    report = model.report
    summary = report.summary
    nodes = [*report.nodes, *report.function_nodes]
    has_other_sizes = summary.dims != trial.sizes.dims or any(port.shape is None for port in summary.inputs)
    if has_other_sizes or summary.values or trial.flags:
        if len(nodes) * _SECONDS_TO_TRACE_A_NODE > model.process.seconds_left() / 2:
            return None
        is_settled_by_data = any(gap.reason == "data_dependent" for gap in report.structure.shapes.gaps)
        if summary.macs_complete or trial.flags or not is_settled_by_data:
            model.folder.mkdir(exist_ok=True)
            graph = model.folder / "onnxray-graph.onnx"
            graph.write_bytes(model.skeleton.encoded)
            sizes = InputSizes(shapes=trial.sizes.shapes, values=dict(trial.flags))
            summary = analyze_files(graph, {}, sizes).report.summary
    if summary.macs_complete:
        return summary.macs

    if any(has_uncounted_work(node.domain, node.op_type) and not _has_rule(node) for node in nodes):
        return None
    with model.load(LoadOptions(thread_count(), optimise=False, profile=True)) as session:
        session.run(trial.feed)
        return _count_events(model, session.end_profile())


def _count_events(model: StagedModel, events: list[NodeEvent]) -> int | None:
    costly_operators = {op_type for _, op_type in COST_RULES}
    total, seen = 0, set()
    for event in events:
        if event.op_type not in costly_operators:
            continue
        node = model.names.find(event.name)
        macs = _by_rule(node, event) if node and node.op_type == event.op_type and _has_rule(node) else None
        if node is None or macs is None:
            return None
        total += macs
        seen.add(node.id)
    main_nodes = (node for node in model.report.nodes if node.graph == 0 and not node.dead)
    is_complete = bool(events) and all(node.id in seen for node in main_nodes if _has_rule(node))
    return total if is_complete and total < 2**63 else None


def _has_rule(node: Node) -> bool:
    return (node.domain, node.op_type) in COST_RULES


def _by_rule(node: Node, event: NodeEvent) -> int | None:
    present = [value for value in node.inputs if value.name]
    if len(present) != len(event.input_shapes) or not event.output_shapes:
        return None
    shapes = iter(event.input_shapes)
    inputs = [tensor(value.dtype, next(shapes)) if value.name else None for value in node.inputs]
    attributes = [Attribute(name, AttributeProto(), value, None) for name, value in node.attributes.items()]
    used = [bool(value.name) for value in node.outputs]
    call = Call(node.op_type, node.domain, {node.domain: node.opset or 1}, None, attributes, inputs, used)
    try:
        return COST_RULES[node.domain, node.op_type](call, tensor(None, event.output_shapes[0]))
    except (InvalidNodeError, *BROKEN_NODE_ERRORS):
        return None
