"""Judges a release by a policy, keeps what its build was told, and accepts regressions."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import cast

from onnxray.gate import Verdict, apply_acceptances
from onnxray.gate.bundles.checking import BundleVerdict, check_bundle
from onnxray.gate.bundles.policy import BundlePolicy, check_bundle_rule_name
from onnxray.gate.bundles.scenarios import with_own_scenarios, without_other_steps
from onnxray.registry.bundles import lookup, policies, reading
from onnxray.registry.catalog import Catalog
from onnxray.registry.evidence import RunsPending
from onnxray.registry.gates import acceptances, verdicts
from onnxray.registry.gates.baselines import Baselines, same_part
from onnxray.registry.gates.histories import BUNDLES
from onnxray.registry.gates.recording import Recorder, check_rule_names
from onnxray.registry.jobs.results import LONGEST_WAIT_SECONDS
from onnxray.registry.lookup import Row
from onnxray.registry.records import AcceptedRegression
from onnxray.registry.webhooks import events


class ReleaseGate:
    """The verdicts of one release. Making it raises NotFound if there is no such release."""

    def __init__(self, catalog: Catalog, bundle: str, ref: str) -> None:
        self._catalog = catalog
        self._database = catalog.registry.database
        with self._database.read() as connection:
            self._release = lookup.locate(connection, catalog.access, bundle, ref)
        self.bundle = bundle
        self.label: str = self._release.label
        announce = partial(events.release_verdict_recorded, bundle)
        self._recorder = Recorder(catalog, BUNDLES, self._release.id, BundleVerdict, announce)

    def judge(self, policy: BundlePolicy | None, wait: float) -> BundleVerdict:
        """Returns the verdict of this policy, or else of the bundle's own.

        It starts the runs that the policy needs, and raises Busy unless they end within `wait` seconds.
        """
        catalog, release = self._catalog, self._release
        with self._database.read() as connection:
            policy = policy or policies.policy_of(lookup.find_bundle(connection, catalog.access, self.bundle))
            rules = policy or BundlePolicy()
            head = reading.load_contents(connection, self.bundle, release)
            # Settled once, so that an alias which moves meanwhile cannot give the parts different baselines.
            found = Baselines(connection, BUNDLES).find(release, rules.baseline)
            base = reading.load_contents(connection, self.bundle, found.version) if found.version else None
            part_baselines = {part: same_part(connection, found, part) for part in head.parts}
            steps = {part: _steps(row) for part, row in lookup.part_versions(connection, release.id).items()}
        all_steps = {step for own in steps.values() for step in own}

        def judge_part(part: str, seconds: float) -> Verdict:
            stored = catalog.report(f"{self.bundle}.{part}", self.label)
            own = with_own_scenarios(rules.for_part(part), head.parts[part], head.parts.values())
            # A step that the part served in the baseline still counts, so that losing it does not go unseen.
            own = without_other_steps(own, steps[part] | _steps(part_baselines[part].version), all_steps)
            return verdicts.judge(catalog, stored, own, seconds, part_baselines[part])

        part_verdicts = _judge_all(head.parts, judge_part, wait)
        verdict = check_bundle(policy, head, base, part_verdicts, first_version=found.none_yet)
        with self._database.read() as connection:
            covering = acceptances.covering(connection, release, found.version, BUNDLES)
        return cast(BundleVerdict, apply_acceptances(verdict, covering))

    def record(self, verdict: BundleVerdict) -> BundleVerdict:
        return self._recorder.record(verdict)

    def recorded(self) -> BundleVerdict | None:
        return self._recorder.recorded()

    def acceptances(self) -> list[AcceptedRegression]:
        with self._database.read() as connection:
            return acceptances.made_for(connection, self._release.id, BUNDLES)

    def accept(self, reason: str, rules: Sequence[str], *, lasting: bool) -> AcceptedRegression:
        check_rule_names(rules, check_bundle_rule_name)
        return self._recorder.accept(
            reason, rules, lasting, judge=lambda: self.judge(None, LONGEST_WAIT_SECONDS)
        )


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
