"""What a fix is asked to do, and what it answers. Fixes are stored, so a new field needs a default."""

from datetime import datetime
from typing import Literal, get_args

from onnxray.report.base import Record
from onnxray.report.compatibility import TargetVerdict
from onnxray.report.runs import Comparison, RunStatus, Runtime, TaskChoice

FixOutcome = Literal["fixed", "not_fixed"]
Int8Mode = Literal["static", "dynamic", "weights"]
INT8_MODES: tuple[Int8Mode, ...] = get_args(Int8Mode)


class FixOptions(Record, kw_only=True):
    """With none set, a fix only cleans up."""

    dims: dict[str, int] = {}
    shapes: dict[str, list[int]] = {}
    float16: bool = False
    int8: bool = False
    min_cosine: float | None = None  # The least cosine that any output may have with the original's.
    min_kept: float | None = None  # The least share of the original's decisions on the samples.
    max_accuracy_drop: float | None = None  # As a share of the labelled samples.
    repair: bool = (
        False  # Change the attribute that keeps the model from giving the samples' expected outputs.
    )
    int8_mode: Int8Mode | None = None  # None leaves it to be chosen by the model and the target.
    task: TaskChoice | None = None  # What the model decides. None leaves it to be recognised.


class FixChange(Record):
    code: str  # Such as "folded", "rewritten" or "kept_in_float".
    message: str
    count: int  # How many nodes, tensors or dimensions it concerns.
    approximates: bool = False  # It moves the outputs by more than rounding does.
    names: list[str] = []  # Of the first nodes or tensors that it concerns.


class Obstacle(Record):
    """One reason why no model was written, with the original's nodes that it concerns."""

    reason: str
    advice: str | None = None
    op_type: str | None = None
    node_count: int = 0
    nodes: list[str] = []  # The names of the first of them.
    node_ids: list[int] = []  # Their ids in the original's report.


class Drawback(Record):
    """A way in which a verified result is no better than the original, or worse, or a part that is unverified."""

    code: Literal["slower", "not_smaller", "nothing_delegated", "sizes_fixed", "other_mode", "unverified"]
    message: str  # It completes "Fixed and verified, but".


class FixFigures(Record, kw_only=True):
    """A model before or after a fix. The verdict, share and partitions are None without a target."""

    file_bytes: int
    node_count: int
    opset: int | None
    ir_version: int | None
    verdict: TargetVerdict | None = None
    macs_share: float | None = None
    partitions: int | None = None
    latency_ms: float | None = None  # The median CPU time of an inference on one thread.


class Fix(Record, kw_only=True):
    """The answer to a request for a fix. What is unknown is None."""

    id: int | None = None  # None for a fix with no server.
    status: RunStatus = "ended"
    outcome: FixOutcome | None = None
    options: FixOptions
    target: str | None = None
    samples: str | None = None  # None for generated inputs.
    changes: list[FixChange] = []  # If it is not fixed, those that were made before it stopped.
    before: FixFigures | None = None
    after: FixFigures | None = None
    comparison: Comparison | None = None  # Of the result with the original, over all of `verified_on`.
    verified_on: list[dict[str, list[int]]] = []  # Each distinct set of input shapes that both were run on.
    case_count: int = 0  # How many sets of inputs both were run on.
    probes: list[
        str
    ] = []  # The unusual inputs that both also ran on, such as "zeros". Each was judged alone.
    runtime: Runtime | None = None
    obstacles: list[Obstacle] = []  # Empty if it is fixed.
    notes: list[str] = []  # What limits the answer.
    stored_as: str | None = None  # The result's MODEL@VERSION on a server.
    created_at: datetime | None = None
    ended_at: datetime | None = None
    # With `repair`, the result against the samples' expected outputs. "The original" is then the repaired one.
    expected: Comparison | None = None
    # Whether the target's real engine gave the right answers. If false, its verdict is a prediction, and `notes`
    # or `obstacles` say why. None with no target.
    verified_on_target: bool | None = None
    target_runtime: Runtime | None = None  # That engine, if it did.
    drawbacks: list[Drawback] = []
    int8_mode: Int8Mode | None = None  # The result's. With no result, as it was asked for or chosen.


def why_samples_are_needed(options: FixOptions) -> str | None:
    if options.repair:
        return "A repair needs samples that hold the expected outputs."
    if options.int8_mode == "static":
        return "Static int8 needs samples to calibrate on."
    if options.max_accuracy_drop is not None:
        return "A limit on the drop in accuracy needs samples with labels."
    return "A share of decisions to keep needs samples to count them on." if options.min_kept else None


def check_options(options: FixOptions) -> None:
    """Raises ValueError if the options contradict each other or are out of range."""
    if options.float16 and options.int8:
        raise ValueError("Choose float16 or int8, not both.")
    if options.int8_mode and not options.int8:
        raise ValueError("A mode of int8 needs int8 to be chosen too.")
    if options.min_cosine is not None and not 0 < options.min_cosine <= 1:
        raise ValueError("The least cosine must be above 0 and at most 1, such as 0.995.")
    if any(
        share is not None and not 0 <= share <= 1 for share in (options.min_kept, options.max_accuracy_drop)
    ):
        raise ValueError("The share kept and the drop in accuracy must lie between 0 and 1, such as 0.95.")
    sizes = [*options.dims.values(), *(size for shape in options.shapes.values() for size in shape)]
    if any(size < 0 for size in sizes):
        raise ValueError("A size cannot be negative.")
