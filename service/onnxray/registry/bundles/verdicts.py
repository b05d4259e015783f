"""Judges a release by a policy: each of its parts, and then the whole."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress

from onnxray.gate import Policy, Verdict, default_policy
from onnxray.gate.bundles.checking import check_bundle
from onnxray.gate.bundles.policy import BundlePolicy, with_own_scenarios, without_other_steps
from onnxray.registry.bundles import lookup, reading
from onnxray.registry.evidence import RunsPending
from onnxray.registry.history.baselines import FoundBaseline, same_part
from onnxray.registry.history.gate import Gate
from onnxray.registry.history.kinds import BUNDLES
from onnxray.registry.lookup import Row
from onnxray.registry.versions.verdicts import check_version


class ReleaseGate(Gate):
    history = BUNDLES

    def require_reports(self) -> None:
        with self.catalog.registry.database.read() as connection:
            if not BUNDLES.where(connection, (BUNDLES.versions.c.id == self.version.id) & BUNDLES.analysed):
                reading.load_contents(connection, self.name, self.version)

    def _check(self, policy: Policy | None, baseline: FoundBaseline, wait: float | None) -> Verdict:
        assert policy is None or isinstance(policy, BundlePolicy)
        rules = policy or BundlePolicy(forbid=default_policy().forbid)
        with self.catalog.registry.database.read() as connection:
            head = reading.load_contents(connection, self.name, self.version)
            base = (
                reading.load_contents(connection, self.name, baseline.version) if baseline.version else None
            )
            parts = lookup.part_versions(connection, self.version.id)
            part_baselines = {part: same_part(connection, baseline, part) for part in parts}
        all_steps = {step for version in parts.values() for step in _steps(version)}

        def judge_part(part: str, seconds: float) -> Verdict:
            found = part_baselines[part]
            own = with_own_scenarios(rules.for_part(part), head.parts[part], head.parts.values())
            # A step that the part served in the baseline still counts, so that losing it does not go unseen.
            own = without_other_steps(own, _steps(parts[part]) | _steps(found.version), all_steps)
            return check_version(self.catalog, parts[part].id, own, found, None if wait is None else seconds)

        part_verdicts = _judge_all(head.parts, judge_part, wait or 0)
        return check_bundle(policy, head, base, part_verdicts, first_version=baseline.none_yet)


def _steps(version: Row | None) -> set[str]:
    """Returns the names of a version's automatic scenarios."""
    return set() if version is None else set(version.automatic_scenarios or ())


def _judge_all(
    parts: Collection[str], judge: Callable[[str, float], Verdict], wait: float
) -> dict[str, Verdict]:
    """Starts the runs of all parts before it waits for any, so that workers can share them."""
    deadline = time.monotonic() + wait
    ready = {}
    for part in parts:
        with suppress(RunsPending):
            ready[part] = judge(part, 0)
    return {part: ready.get(part) or judge(part, max(deadline - time.monotonic(), 0)) for part in parts}
