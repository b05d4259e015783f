"""Random histories against a small model of the rules: no unreviewed regression passes, and no sound build fails.

A model is its width, and a change is a step in that width. The model of the rules knows which change each build
holds, which the service has to work out.
"""

import random
from contextlib import closing
from dataclasses import dataclass, field, replace

import pytest

from onnxray.registry.evidence import RunsPending
from tests.service.local_history import MAIN, LocalHistory, pull_request
from tests.service.samples import dense

START, MOST, MOST_GROWTH = 100, 130, 5
POLICY = f"limits: {{parameter_count: {{max: {8 * MOST}, max_increase: {8 * MOST_GROWTH}}}}}\n"
UPLOAD = replace(MAIN, gated=False)


@dataclass
class Good:
    """A build of main that passed or was accepted."""

    label: str
    width: int
    content: bytes
    most: int = MOST  # With any accepted excess.


@dataclass
class PullRequest:
    number: str
    step: int = 0
    last: Good | None = None  # Its last build, good or not.
    reviewed: list = field(default_factory=list)  # (rules, width, step) of each acceptance.
    let_through: set = field(default_factory=set)  # (rule, width, step) of each build beyond a limit.

    def covered(self, width):
        """The rules under which it was reviewed at this width or more, or with this step or more."""
        return {rule for rules, was, by in self.reviewed if width <= was or self.step <= by for rule in rules}


class Play:
    def __init__(self, history, seed):
        self.history, self.random = history, random.Random(seed)
        # No two changes are the same step, since an equal step in the same module is what marks a merge.
        self.steps = self.random.sample(range(1, 41), 40)
        self.open, self.merged, self.disposable, self.commits = [], [], [], 0
        content = dense(START)
        self.good = [Good(history.upload(content, UPLOAD, commit="first"), START, content)]
        history.store_policy(POLICY)

    @property
    def main(self):
        return self.good[-1]

    def broken(self, width):
        rules = {"max": width > self.main.most, "max_increase": width > self.main.width + MOST_GROWTH}
        return {rule for rule, is_broken in rules.items() if is_broken}

    def commit(self):
        self.commits += 1
        return f"commit-{self.commits}"

    def new_step(self):
        """A change that nobody has reviewed, or none."""
        taken = {width for each in self.open for _, width, _ in each.let_through}
        fresh = [step for step in self.steps if self.main.width + step not in taken]
        if not fresh or self.random.random() < 0.2:
            return 0
        self.steps.remove(fresh[0])
        return fresh[0]

    def check(self, verdict, failing):
        failed = {each.rule.rpartition(".")[2] for each in verdict.results if each.status == "failed"}
        assert (verdict.baseline, failed, verdict.passed) == (self.main.label, failing, not failing)

    def take(self, label, width, content):
        most = MOST if width <= MOST else max(width, self.main.most)
        self.good.append(Good(label, width, content, most))

    def land(self, content, width, failing, **fields):
        """Builds main. A build that fails is then accepted, or else its change is taken out again."""
        self.check(self.history.push(content, commit=self.commit(), **fields), failing)
        label = self.history.last
        if failing and self.random.random() < 0.6:
            self.disposable.append(label)
            return False
        if failing:
            self.history.accept(label, MAIN, lasting=self.random.random() < 0.5)
        self.take(label, width, content)
        return True

    def push(self):
        width = self.main.width + self.new_step()
        self.land(dense(width), width, self.broken(width))

    def shrink(self):
        width = max(self.main.width - self.random.randint(1, 30), 10)
        self.land(dense(width), width, self.broken(width))

    def revert(self):
        """To an earlier and narrower version, under its old label."""
        if older := [each for each in self.good if each.width < self.main.width and each.width <= MOST]:
            old = self.random.choice(older)
            self.land(old.content, old.width, set(), label=old.label)

    def repeat_a_merged_step(self):
        if self.merged:
            width = self.main.width + self.random.choice(self.merged)
            if all(width != seen for each in self.open for _, seen, _ in each.let_through):
                self.land(dense(width), width, self.broken(width))

    def upload(self):
        """By the page or the API. Its verdict is recorded by the sweeper, or else before the next build's."""
        width = self.main.width + self.new_step()
        content = dense(width)
        label = self.history.upload(content, UPLOAD)
        if self.random.random() < 0.5:
            self.history.sweep()
            self.check(self.history.gate(label).recorded(), self.broken(width))
        if not self.broken(width):
            self.take(label, width, content)

    def fix(self):
        if self.history.kind == "model":
            self.history.upload(dense(10), UPLOAD, derived_from=f"net@{self.main.label}")
            self.history.sweep()

    def lose_a_run(self):
        with pytest.raises(RunsPending):
            self.history.push(dense(self.main.width + 50), policy=POLICY + "run:", commit=self.commit())

    def build_a_pull_request(self):
        if self.random.random() < 1 - len(self.open) / 3:
            request = PullRequest(self.commit())
            self.open.append(request)
        else:
            request = self.random.choice(self.open)
        if request.last is None or self.random.random() < 0.4:
            request.step = self.new_step()
        step, origin = request.step, pull_request(request.number)
        width = self.main.width + step
        content, broken = dense(width), self.broken(width)
        covered = request.covered(width)
        self.check(self.history.push(content, origin, commit=self.commit()), broken - covered)
        request.last = Good(self.history.last, width, content)
        if broken - covered and self.random.random() < 0.7:
            rules = {rule.rpartition(".")[2] for rule in self.history.accept(request.last.label).rules}
            assert rules >= broken
            request.reviewed.append((rules, width, step))
            covered |= rules
        exceeded = broken | {"max"} if width > MOST else broken
        request.let_through |= {(rule, width, step) for rule in covered & exceeded}

    def merge(self):
        """By a fast-forward under the same label, with the same files, or exported again on top of today's main."""
        if not self.open:
            return
        request = self.open.pop(self.random.randrange(len(self.open)))
        width, last = self.main.width + request.step, request.last
        if any(width == seen for each in self.open for _, seen, _ in each.let_through):
            self.open.append(request)
            return
        is_current = width == last.width
        content = last.content if is_current and self.random.random() < 0.6 else dense(width)
        label = last.label if content is last.content and self.random.random() < 0.5 else None
        covered = {rule for rule, was, by in request.let_through if by == request.step or was == width}
        covered &= request.covered(width)
        needed = self.broken(width)
        if not self.land(content, width, needed - covered, label=label):
            self.open.append(request)
            self.disposable.pop()
        elif needed & covered or content is last.content:
            self.merged.append(request.step)
        elif request.reviewed:
            self.open.append(replace(request, step=0, last=Good("", -1, b"")))

    def delete(self):
        if self.disposable:
            self.history.delete(self.disposable.pop())

    def retention(self):
        self.history.sweep()
        assert self.main.label in self.history.apply_retention()


ACTIONS = {
    Play.build_a_pull_request: 9,
    Play.merge: 5,
    Play.push: 2,
    Play.shrink: 2,
    Play.upload: 2,
    Play.revert: 1,
    Play.repeat_a_merged_step: 1,
    Play.fix: 1,
    Play.lose_a_run: 1,
    Play.delete: 1,
    Play.retention: 1,
}


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(each, marks=pytest.mark.long) for each in range(2, 10))]
)
def test_only_what_is_sound_or_was_reviewed_passes(tmp_path, kind, seed):
    with closing(LocalHistory(tmp_path, kind)) as history:
        play = Play(history, f"{kind} {seed}")
        for action in play.random.choices(list(ACTIONS), list(ACTIONS.values()), k=50):
            action(play)
