"""Which verdict a page shows: the one that the version's build was given, or else the stored policy's."""

from dataclasses import dataclass

import msgspec

from onnxray.gate import Verdict
from onnxray.registry.evidence import RunsPending
from onnxray.registry.history import policies
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.records import Version
from onnxray.registry.reports.stored import StoredReport
from onnxray.registry.versions.verdicts import VersionGate
from onnxray.web.context import current_catalog


@dataclass(frozen=True)
class ShownVerdict:
    verdict: Verdict
    recorded: bool


def recorded_gate(version: Version) -> ShownVerdict | None:
    """Decodes no report. A build that had no rules to check counts as none."""
    verdict = VersionGate(current_catalog(), version.model, version.version).recorded()
    return ShownVerdict(verdict, recorded=True) if verdict and verdict.results else None


def find_gate(stored: StoredReport, baseline: str | None = None) -> ShownVerdict | None:
    """Returns the recorded verdict, or else the stored policy's: against `baseline`, if that is given.

    Looking at a page starts no run, so it returns None if the stored policy needs one that has not ended.
    """
    if gate := recorded_gate(stored.version):
        return gate
    own = policies.find_policy(current_catalog(), MODELS, stored.version.model)
    if own is None:
        return None
    policy = msgspec.structs.replace(own.policy, baseline=baseline or own.policy.baseline)
    try:
        verdict = VersionGate(current_catalog(), stored.version.model, stored.version.version).judge(
            policy, wait=None
        )
        return ShownVerdict(verdict, recorded=False)
    except RunsPending:
        return None
