"""A policy with every shorthand spelled out. Its JSON form is itself a policy that reads back the same."""

from typing import Literal

from onnxray.report.base import Record
from onnxray.report.findings import Severity
from onnxray.report.runs import LOCAL_RUNNER, RUN_FINDING_SEVERITIES, TaskChoice
from onnxray.report.scenarios import Scenario

Level = Literal["fail", "warn"]

MAX_POLICY_BYTES = 256 * 1024
AUTO = "auto"
PREVIOUS = "previous"
BRANCH_PREFIX = "branch:"
BREAKING_CHANGE = "breaking_change"
AUTOMATIC_SCENARIOS = ("prefill", "decode")  # Of a model with a KV cache.
BOUNDS = ("max", "min", "max_increase", "max_decrease")
RELATIVE_BOUNDS = ("max_increase", "max_decrease")


class PolicyError(ValueError):
    """The text is no policy. The message names the place, the cause and the remedy."""


class Limit(Record):
    """Bounds on one figure. A change from the baseline is an amount, or a percentage such as "5%"."""

    max: int | None = None
    min: int | None = None
    max_increase: int | str | None = None
    max_decrease: int | str | None = None
    allow_partial: bool = False  # Judge a lower bound as if it were the whole figure.
    level: Level = "fail"

    @property
    def bounds(self) -> list[str]:
        """The names of the bounds that are set."""
        return [bound for bound in BOUNDS if getattr(self, bound) is not None]


class ScenarioRule(Scenario):
    """A scenario, and limits on the figures at its sizes. One with only limits is an automatic one."""

    limits: dict[str, Limit] = {}

    @property
    def compares(self) -> bool:
        """Whether it needs the baseline's figures at the same sizes."""
        return any(bound in RELATIVE_BOUNDS for limit in self.limits.values() for bound in limit.bounds)


class RequiredTarget(Record):
    target: str
    macs_share: float | None = None  # The least share, from 0 to 1, that must stay on the target.
    level: Level = "fail"


class Forbidden(Record):
    """One of a finding's `code` (or "breaking_change"), an `op_type` (or "domain::Name") and a `severity`."""

    code: str | None = None
    op_type: str | None = None
    level: Level = "fail"
    severity: Severity | None = None  # Any finding of this severity or a higher one.

    @property
    def covers_runs(self) -> bool:
        return self.severity is not None or self.code in RUN_FINDING_SEVERITIES


class OutputLimits(Record):
    """How near the worst output must stay to its reference. Each is a share from 0 to 1."""

    min_cosine: float | None = None
    max_relative_error: float | None = None
    min_agreement: float | None = None
    level: Level | None = None  # None is the level of the run.
    min_kept: float | None = None  # Of the decisions, such as detections.


class AccuracyLimits(Record):
    """Limits on the share of the samples' labels that the model gets right."""

    min: float | None = None
    max_drop: float | None = None  # The other version's share minus this one's.
    level: Level | None = None


class LatencyLimits(Record):
    max: float | None = None  # In milliseconds.
    max_increase: str | None = None  # A percentage such as "10%".
    level: Level | None = None


class MemoryLimits(Record):
    max: int | None = None  # In bytes.
    level: Level | None = None


_RUN_SECTIONS = {
    "outputs": OutputLimits,
    "expected": OutputLimits,
    "accuracy": AccuracyLimits,
    "latency": LatencyLimits,
    "peak_memory": MemoryLimits,
}
# Every limit on a run, as its section and its bound.
RUN_LIMITS = [
    (key, bound)
    for key, section in _RUN_SECTIONS.items()
    for bound in section.__struct_fields__
    if bound != "level"
]


class RunRule(Record):
    """Demands that the model runs with finite outputs, and limits what that run measures."""

    runner: str = LOCAL_RUNNER
    samples: str | None = None  # None is the set called "default" if there is one, else generated inputs.
    against: str | None = None  # A model's name, or MODEL@REF. None is the baseline.
    outputs: OutputLimits | None = None  # Compared with the other version's.
    expected: OutputLimits | None = None  # Compared with the outputs that the samples hold.
    latency: LatencyLimits | None = None
    peak_memory: MemoryLimits | None = None
    level: Level = "fail"
    scenario: str | None = None  # None is the version's own sizes.
    task: TaskChoice | None = None  # None leaves it to be recognised.
    accuracy: AccuracyLimits | None = None

    @property
    def compares(self) -> bool:
        """Whether the run needs another version: the one that `against` names, or else the baseline."""
        limits_slowdown = self.latency is not None and self.latency.max_increase is not None
        limits_drop = self.accuracy is not None and self.accuracy.max_drop is not None
        return self.outputs is not None or limits_slowdown or limits_drop

    @property
    def can_fail(self) -> bool:
        """Whether the entry or one of its limits can fail a build."""
        sections = filter(None, (getattr(self, key) for key in _RUN_SECTIONS))
        return "fail" in (self.level, *(section.level for section in sections))

    @property
    def is_on_optional_device(self) -> bool:
        """Whether it only warns and names a runner. `forbid` then does without it while the runner is away."""
        return self.runner != LOCAL_RUNNER and not self.can_fail


class Policy(Record):
    baseline: str = AUTO  # An alias, a label, "auto", "previous" or "branch:NAME".
    limits: dict[str, Limit] = {}
    targets: list[RequiredTarget] = []
    forbid: list[Forbidden] = []
    run: list[RunRule] = []
    scenarios: dict[str, ScenarioRule] = {}


def default_policy() -> Policy:
    """Returns the policy of a build that gives none and has none stored."""
    return Policy(forbid=[Forbidden(severity="error")])


def needed_runs(policy: Policy) -> list[RunRule]:
    """Returns the runs that the policy's rules require, in the order of its entries."""
    if policy.run:
        return list(policy.run)
    if any(forbidden.covers_runs for forbidden in policy.forbid):
        return [RunRule()]
    return []


def needed_scenarios(policy: Policy) -> dict[str, ScenarioRule]:
    """Returns the policy's scenarios, and the automatic ones that its runs name."""
    named_by_runs = {rule.scenario: ScenarioRule() for rule in policy.run if rule.scenario}
    return named_by_runs | policy.scenarios


# The policy that a new model is offered.
STARTER_POLICY = """\
# Compare a pull request with its base branch, and any other version with the one before it.
# A version that failed is never the baseline.
baseline: auto

limits:
  file_bytes: {max_increase: 10%}
  # Where shapes depend on the data, judge the MACs that are known.
  macs: {max_increase: 10%, allow_partial: true}

# The model must load, run and give finite outputs.
run:
  # Retraining moves the outputs. Where a change should not, limit that too:
  # outputs: {min_cosine: 0.99}
  # latency: {max_increase: 20%}

forbid:
  - {severity: error}  # Any error that the analysis or the run finds.
  - breaking_change    # A change to the inputs or outputs that breaks a caller.
"""
