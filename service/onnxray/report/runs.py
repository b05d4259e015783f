"""What running a model yields. Runs are stored, so a new field needs a default."""

from datetime import datetime
from typing import Literal, get_args

from onnxray.report.base import Json, Record
from onnxray.report.findings import Finding, Severity
from onnxray.report.provider_options import HIDDEN, recorded_options

# Raise it when a stored run or profile would no longer decode as it is.
RUN_FORMAT_VERSION = 1

LOCAL_RUNNER = "local"

# Below this relative error, float32 outputs differ only by the order of a sum.
NOTICEABLE_ERROR = 1e-4

RunStatus = Literal["queued", "running", "ended"]
# "refused": the runtime does not load it. "failed": it loads, and no attempt ran.
# "not_tried" says nothing about the model; `error` gives the reason.
Outcome = Literal["ran", "refused", "failed", "not_tried"]
# Why a run was not tried. "machine": a process was killed or a disk failed, so it should be repeated.
# "unsupported": the model cannot be run here by its nature. "setup": the time limit, the samples or the files
# did not serve, or onnxray itself failed.
NotTriedCause = Literal["machine", "unsupported", "setup"]
# "checks": not all inputs were run or checked, so a finding may be missing. "comparison": `against` covers only some.
# "self_checks": the model was not compared with itself, so only the warnings of that stage may be missing.
# "measurements": it was stopped after all of those, so only figures and causes are missing.
GapKind = Literal["checks", "comparison", "self_checks", "measurements"]

# Every code that a run can raise, with its gravest severity. docs/runs.md says what each one means.
RUN_FINDING_SEVERITIES: dict[str, Severity] = {
    "does_not_load": "error",
    "fails_to_run": "error",
    "non_finite_output": "error",
    "differs_from_expected": "error",
    "runtime_mismatch": "error",
    "dead_output": "error",
    "reduced_precision": "warning",
    "provider_fallback": "warning",
    "activation_overflow": "warning",
    "batch_dependent": "warning",
    "optimizer_mismatch": "warning",
    "output_mismatch": "warning",
    "random_output": "info",
    "samples_converted": "info",
    "not_compared": "info",
    "compared_on_generated_inputs": "info",
    "measured_on_cpu": "info",
    "cut_short": "info",
}

# Why two outputs have no figures. "missing": the head lacks it. "shape", "type": they differ in that.
# "non_finite": one holds NaN or infinity where the other does not.
Mismatch = Literal["missing", "shape", "type", "non_finite"]

# What a model decides. docs/runs.md says what one decision is in each.
Task = Literal["classes", "detections", "masks", "text", "tokens", "neighbours"]
TaskChoice = Literal[Task, "none"]
TASK_CHOICES: tuple[TaskChoice, ...] = get_args(TaskChoice)
_DECISION_NOUNS: dict[Task, str] = {
    "classes": "best classes",
    "detections": "detections",
    "masks": "mask pixels",
    "text": "lines of text",
    "tokens": "next tokens",
    "neighbours": "nearest neighbours",
}


class Runtime(Record, omit_defaults=True):
    name: str  # As `--runtime` takes it.
    version: str
    # ONNX Runtime's execution provider, such as "CUDAExecutionProvider". Absent for its CPU provider.
    provider: str | None = None
    provider_version: str | None = None  # Only of a plugin, which has releases of its own.
    # The CPU stands in for the device, so latency and memory say nothing of the device, and no rule uses them.
    emulated: bool = False
    # Those that the user gave. A value is "<hidden>" unless it is known to be no secret.
    provider_options: dict[str, str] = {}

    def __post_init__(self) -> None:
        self.provider_options = recorded_options(self.provider_options)

    @property
    def hidden_options(self) -> list[str]:
        return [key for key, value in self.provider_options.items() if value == HIDDEN]

    @property
    def in_words(self) -> str:
        provider = " ".join(filter(None, (self.provider, self.provider_version)))
        notes = [f"{key}={value}" for key, value in sorted(self.provider_options.items())]
        notes += ["emulated"] if self.emulated else []
        words = f"{self.name} {self.version}" + (f" with {provider}" if provider else "")
        return f"{words} ({', '.join(notes)})" if notes else words


class ProviderNodes(Record):
    """Which nodes an execution provider took, of those that were left when ONNX Runtime divided the graph."""

    taken: int
    total: int
    node_share: float  # `taken` over `total`, and 1 if no node was left.
    cpu_operators: dict[str, int] = {}  # How many nodes of each operator stayed on the CPU.
    cpu_node_ids: list[int] = []  # The first 1,000 of those that stand for a node of the model.
    partitions: int | None = None  # How many graphs it compiled. None if it runs single nodes, or took none.


class Machine(Record):
    system: str
    architecture: str
    processor: str | None
    cores: int | None
    memory_bytes: int | None


class RunError(Record):
    message: str
    node_id: int | None = None
    cause: NotTriedCause | None = None  # Only if it was not tried. Release 0.2.0 stored none.
    advice: str = ""  # Which limit to raise, if the run met one.


class Gap(Record):
    """Something that a run was asked for and did not do. A rule that needs it fails."""

    kind: GapKind
    message: str
    advice: str = ""


class RunOutput(Record):
    name: str
    dtype: str | None
    shape: list[int] | None
    non_finite: int  # How many of its elements are NaN or infinite.
    random: bool = False  # It depends on a random operator, so it differs from one inference to the next.


class Latency(Record):
    """In milliseconds."""

    median: float
    p90: float
    load: float
    threads: int | None = None  # How many the runtime was allowed.
    # Other work kept it waiting for a core. None if the system does not say.
    machine_busy: bool | None = None
    idle_at_least: float | None = None  # If busy: the least that it could take with the machine to itself.


class OutputPart(Record):
    """One of the unlike quantities that an output joins, such as a detector's scores beside its boxes."""

    slice: str  # In numpy's notation, such as "[:, 4:22]".
    cosine: float | None  # Both are None if the part is nearly zero in both models.
    relative_error: float | None
    dead: bool = False  # It is constant over inputs on which the base's varies.


class OutputComparison(Record):
    name: str
    cosine: float | None
    relative_error: float | None  # The norm of head - base over the norm of base, over all samples.
    max_error: float | None
    # The share of equal values for integers and strings, and of equal arg-maxes along the last axis for floats.
    agreement: float | None
    # If set, the figures are None and the output does not agree, unless it is `random`.
    mismatch: Mismatch | None = None
    detail: str | None = None  # The mismatch in words, such as "[1, 10] where [1, 12] was expected".
    # Random by design: its figures or mismatch say nothing, and no limit applies to it. Against another
    # version it is set only if the base is random, since an output that became random did change.
    random: bool = False
    # Empty if the output is one part. Otherwise `cosine` and `relative_error` are those of the worst part.
    parts: list[OutputPart] = []
    dead: bool = False  # It, or a part of it, is constant over inputs on which the base's varies.

    @property
    def has_moved(self) -> bool:
        """Whether it differs by more than rounding, and not by design."""
        if self.random:
            return False
        if self.relative_error is None:
            return self.mismatch is not None or self.agreement not in (None, 1)
        return self.relative_error >= NOTICEABLE_ERROR


class Decisions(Record):
    """How many of the base's decisions on the samples the head makes too."""

    task: Task
    output: str
    total: int  # The base's decisions, and those that only the head makes.
    kept: int
    share: float | None  # None if neither model decides anything, as when a detector sees nothing.
    added: int = 0  # How many of `total` are detections that only the head makes.
    changed_samples: list[str] = []  # The names of the first cases in which a decision changed.
    variation: str | None = None  # Set if they were counted on a variation of the samples, which keeps fewer.

    @property
    def noun(self) -> str:
        return _DECISION_NOUNS[self.task]

    @property
    def in_words(self) -> str:
        """As in "keeps 49 of 57 detections"."""
        noun = self.noun
        if not self.total:
            return f"has no {noun} to keep"
        added = f" and adds {self.added:,}" if self.added else ""
        where = f" on {self.variation}" if self.variation else ""
        return f"keeps {self.kept:,} of {self.total - self.added:,} {noun}{added}{where}"


class WorstInputs(Record):
    """The inputs on which the outputs were furthest off."""

    sample: str | None  # The name of the case, which is "" in a lone file. None for generated inputs.
    shapes: dict[str, list[int]]
    # Such as "another batch (batch=3)", if they were varied from the usual inputs.
    variation: str | None = None


class Accuracy(Record):
    value: float  # The share of the labelled rows whose best class is their label.
    count: int

    @property
    def in_words(self) -> str:
        return f"{self.value:.1%} ({round(self.value * self.count):,} of {self.count:,})"


class AccuracyChange(Record):
    """The head's accuracy minus the base's, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def in_words(self) -> str:
        return f"{100 * self.value:+.1f} points ({100 * self.low:+.1f} to {100 * self.high:+.1f})"


class Suspect(Record):
    node_id: int
    node: str
    op_type: str
    module: str  # Against a recording, as PyTorch's `named_modules()` names it. "" is the root.
    error: float  # The relative error that this node adds when its inputs are the base's.
    change: str | None = None  # What differs there, if that is known, such as "strides [2, 2] → [1, 1]".
    # Against a version, how far this node's error alone moves the worst part of an output, if that was measured.
    harm: float | None = None
    # These three are known only against a recording.
    node_ids: list[int] = []  # All the nodes that stand for the PyTorch call.
    function: str | None = None  # What was called, such as "interpolate".
    line: str | None = None  # From where, such as "model.py:42".

    @property
    def in_words(self) -> str:
        """Describes a suspect of `Run.expected`, beginning with its module."""
        call = " at ".join(filter(None, (self.function, self.line)))
        place = (self.module or "the root module") + (f" ({call})" if call else "")
        change = f": {self.change}" if self.change else ""
        node = f'{self.op_type} node "{self.node}"{change}'
        return f"{place}, {node}" if self.module or self.node_ids else node


class Comparison(Record, kw_only=True):
    """`cosine` and `relative_error` are those of the worst output, leaving out the `random` ones.

    Both are None if such an output has a `mismatch`, or if no output has figures. `outputs` has every output
    of the base, or every one that the samples expect. An output of strings has only `agreement`. Where the
    base is all zeros and the head is not, `cosine` is 0 and `relative_error` is 1.
    """

    decisions: Decisions | None = None  # None without samples, or if the task is unknown.
    cosine: float | None
    relative_error: float | None
    outputs: list[OutputComparison]
    worst_inputs: WorstInputs | None = None  # None if nothing differs.
    accuracy_change: AccuracyChange | None = None  # None unless the samples have labels.
    suspects: list[Suspect] = []  # The likeliest first.
    # How many sets of inputs were compared, leaving out variations. Release 0.2.0 stored none.
    case_count: int | None = None


class Ratio(Record):
    """Head over base, with its confidence interval."""

    value: float
    low: float
    high: float

    @property
    def in_words(self) -> str:
        return f"{self.value:.2f}× ({self.low:.2f} to {self.high:.2f})"


class NodeError(Record):
    node_id: int
    error: float  # As a suspect's, to four digits.


class LatencyCause(Record):
    """One kind of change that makes a model slower. The node is the place where it costs the most."""

    message: str
    node_id: int | None  # None for a node that was removed.
    node: str
    op_type: str
    module: str
    milliseconds: float  # The CPU time that it adds to an inference on one thread, in all its places.


class VersionComparison(Comparison, kw_only=True):
    version: str  # MODEL@LABEL, or a file's name.
    latency_ratio: Ratio | None
    same_files: bool = False  # The two are the same bytes, so the base was not run and the ratio is 1.
    # Every node whose error was measured, worst first, up to 2,000.
    node_errors: list[NodeError] = []
    # Largest first. Empty unless the interval of `latency_ratio` lies above 1.
    latency_causes: list[LatencyCause] = []


class Run(Record, kw_only=True):
    """One version, executed by one runner on one set of inputs. What is unknown is None."""

    id: int | None = None  # None for a run with no server.
    format_version: int = RUN_FORMAT_VERSION
    runner: str = LOCAL_RUNNER
    runtime: Runtime | None = None
    machine: Machine | None = None
    status: RunStatus = "ended"
    outcome: Outcome | None = None
    error: RunError | None = None
    samples: str | None = None  # None for generated inputs.
    dims: dict[str, int] = {}
    values: dict[str, Json] = {}  # Of the small inputs, such as flags, that were given or chosen.
    outputs: list[RunOutput] = []
    latency_ms: Latency | None = None
    peak_memory_bytes: int | None = None
    macs: int | None = None
    findings: list[Finding] = []
    expected: Comparison | None = None
    against: VersionComparison | None = None
    created_at: datetime | None = None
    ended_at: datetime | None = None
    # Why `against` is None though a base was given and this model ran. A `not_compared` finding repeats it.
    not_compared: str | None = None
    input_shapes: dict[str, list[int]] = {}  # Of the inputs that `outputs` and `latency_ms` were taken on.
    case_count: int = 0  # How many sets of inputs ran.
    inference_count: int = 0  # How many times this model was run in all.
    scenario: str | None = None  # The scenario whose inputs it had, if any.
    provider_nodes: ProviderNodes | None = None  # Only with `runtime.provider`.
    # The outputs against those of ONNX Runtime on the same machine's CPU, if the run was on anything else.
    reference: Comparison | None = None
    # The narrowest type in which the runtime chose to compute float32, such as "bfloat16", where it says.
    precision: str | None = None
    # None in a run of 0.2.0, which did not tell a gap from a machine's failure.
    gaps: list[Gap] | None = None
    task: TaskChoice | None = None  # As it was asked for. None leaves it to be recognised.
    accuracy: Accuracy | None = None  # None unless the samples have labels.
    label_fault: str | None = None  # Why `accuracy` is None though the samples have labels.
    # Whether the runtime's process was kept from the network and from other files. None if it is not known.
    confined: bool | None = None
    why_not_confined: str | None = None  # A sentence, if `confined` is false.
    # The version that the service asked it to compare with, even if `against` is None.
    base: str | None = None

    @property
    def is_emulated(self) -> bool:
        return self.runtime is not None and self.runtime.emulated


class NodeTime(Record):
    node_id: int | None  # None for a node that the runtime made and that stands for none of the model's.
    node: str
    op_type: str
    module: str
    milliseconds: float


class GroupTime(Record):
    name: str
    node_count: int
    milliseconds: float


class Profile(Record):
    """The measured time of one inference, slowest first. A module's time includes its children's."""

    total_ms: float
    nodes: list[NodeTime]
    operators: list[GroupTime]
    modules: list[GroupTime]
