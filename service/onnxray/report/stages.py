"""The stages of a run that follow its checks, and that a verdict may do without."""

from collections.abc import Callable, Collection
from typing import Literal, get_args

from onnxray.report.runs import Run

# In the order in which they are done. "self_checks" compares the model with itself, in a batch and without
# optimisations, which can only warn. "searches" are those for a wrong attribute and for an engine's fault.
Stage = Literal["self_checks", "latency", "ratio", "suspects", "latency_causes", "profile", "searches"]
STAGES: tuple[Stage, ...] = get_args(Stage)
FOUND_BY_SELF_CHECKS = ("batch_dependent", "optimizer_mismatch")

# Is shown a run whose checks have ended and the stages that have not, and returns the stages that it still wants.
# While "latency" or "ratio" is pending, the run may hold a first figure for it, from fewer timings.
Watcher = Callable[[Run, list[Stage]], Collection[Stage]]
