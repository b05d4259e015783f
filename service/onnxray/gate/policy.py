"""A policy with every shorthand spelled out. Its JSON form is itself a policy that reads back the same."""

from typing import Literal

from onnxray.report.base import Record
from onnxray.report.findings import Severity
from onnxray.report.runs import LOCAL_RUNNER, RUN_FINDING_SEVERITIES
from onnxray.report.scenarios import Scenario

Level = Literal["fail", "warn"]

MAX_POLICY_BYTES = 256 * 1024
AUTO = "auto"
PREVIOUS = "previous"
BRANCH_PREFIX = "branch:"
BREAKING_CHANGE = "breaking_change"
AUTOMATIC_SCENARIOS = ("prefill", "decode")  # Of a model with a KV cache.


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


class ScenarioRule(Scenario):
    """A scenario, and limits on the figures at its sizes. One with only limits is an automatic one."""

    limits: dict[str, Limit] = {}

    @property
    def compares(self) -> bool:
        """Whether it needs the baseline's figures at the same sizes."""
        bounds = [bound for each in self.limits.values() for bound in (each.max_increase, each.max_decrease)]
        return any(bound is not None for bound in bounds)


class RequiredTarget(Record):
    target: str
    macs_share: float | None = None  # The least share, from 0 to 1, that must stay on the target.
    level: Level = "fail"


class Forbidden(Record):
    """One of a finding's `code` (or "breaking_change"), an `op_type` (or "domain::Name") and a `severity`."""

    code: str | None = None
    op_type: str | None = None
    level: Level = "fail"
    severity: Severity | None = None  # Any finding that is this grave or graver.


class OutputLimits(Record):
    """How near the worst output must stay to its reference. Each is a share from 0 to 1."""

    min_cosine: float | None = None
    max_relative_error: float | None = None
    min_agreement: float | None = None
    level: Level | None = None  # None is the level of the run.


class LatencyLimits(Record):
    max: float | None = None  # In milliseconds.
    max_increase: str | None = None  # A percentage such as "10%".
    level: Level | None = None


class MemoryLimits(Record):
    max: int | None = None  # In bytes.
    level: Level | None = None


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

    @property
    def compares(self) -> bool:
        """Whether the run needs another version: the one that `against` names, or else the baseline."""
        limits_slowdown = self.latency is not None and self.latency.max_increase is not None
        return self.outputs is not None or limits_slowdown


class Policy(Record):
    baseline: str = PREVIOUS  # An alias, a label, "auto", "previous" or "branch:NAME".
    limits: dict[str, Limit] = {}
    targets: list[RequiredTarget] = []
    forbid: list[Forbidden] = []
    run: list[RunRule] = []
    scenarios: dict[str, ScenarioRule] = {}


def needed_runs(policy: Policy) -> list[RunRule]:
    """Returns the runs that the policy's rules require, in the order of its entries."""
    if policy.run:
        return list(policy.run)
    if any(forbidden.code in RUN_FINDING_SEVERITIES for forbidden in policy.forbid):
        return [RunRule()]
    return []


def needed_scenarios(policy: Policy) -> dict[str, ScenarioRule]:
    """Returns the policy's scenarios, and the automatic ones that its runs name."""
    named_by_runs = {rule.scenario: ScenarioRule() for rule in policy.run if rule.scenario}
    return named_by_runs | policy.scenarios
