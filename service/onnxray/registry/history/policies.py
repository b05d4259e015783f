"""The stored policy of a model or a bundle, kept as its author wrote it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import models
from onnxray.gate import Policy, PolicyError
from onnxray.gate.bundles.policy import BundlePolicy
from onnxray.gate.policy import AUTO, BRANCH_PREFIX, PREVIOUS
from onnxray.registry import hiding
from onnxray.registry.access import Access
from onnxray.registry.bundles.lookup import part_versions
from onnxray.registry.catalog import Catalog
from onnxray.registry.errors import Changed, Invalid
from onnxray.registry.history.kinds import History, Row
from onnxray.registry.names import LATEST, split_address
from onnxray.registry.reports import team_targets
from onnxray.registry.revisions import Expectation
from onnxray.registry.runners import roster
from onnxray.registry.runs import sample_sets
from onnxray.report.runs import LOCAL_RUNNER
from onnxray.text.cleaning import clean_text
from onnxray.text.suggestions import suggestion
from onnxray.text.typed_files import decode_text


@dataclass(frozen=True)
class StoredPolicy:
    policy: Policy
    text: str
    revision: str  # Changes with every edit, so that a second editor can be stopped.

    @classmethod
    def of(cls, policy: Policy, text: str) -> "StoredPolicy":
        return cls(policy, text, hashlib.sha256(msgspec.json.encode([policy, text])).hexdigest()[:16])


def read_policy(catalog: Catalog, history: History, text: bytes) -> Policy:
    try:
        return history.parse_policy(text, team_targets.target_ids(catalog.registry))
    except PolicyError as error:
        raise Invalid("invalid_policy", str(error)) from error


def find_policy(catalog: Catalog, history: History, name: str) -> StoredPolicy | None:
    """Returns the stored policy, without the names of the models that the caller may not see."""
    with catalog.registry.database.read() as connection:
        stored = _stored(history, history.find_owner(connection, catalog.access, name))
    if stored is None:
        return None
    return StoredPolicy(*hiding.visible_policy(catalog.access, stored.policy, stored.text), stored.revision)


def store_policy(
    catalog: Catalog, history: History, name: str, text: bytes, precondition: Expectation
) -> StoredPolicy:
    """Stores a policy. The model or bundle is created if need be."""
    history.check_names(catalog.access, name)
    typed = StoredPolicy.of(
        read_policy(catalog, history, text), clean_text(decode_text(text).removeprefix("\ufeff"))
    )
    with catalog.registry.database.write() as connection:
        history.lock_or_create_owner(connection, name)
        owner = _lock_for_edit(connection, catalog.access, history, name, precondition)
        policy = msgspec.to_builtins(typed.policy)
        history.update_owner(
            connection, owner.id, policy=policy, policy_text=typed.text, policy_baseline=typed.policy.baseline
        )
    return typed


def delete_policy(catalog: Catalog, history: History, name: str, precondition: Expectation) -> None:
    with catalog.registry.database.write() as connection:
        owner = _lock_for_edit(connection, catalog.access, history, name, precondition)
        history.update_owner(connection, owner.id, policy=None, policy_text=None)


def warnings_about(catalog: Catalog, history: History, name: str, policy: Policy) -> list[str]:
    """Returns a warning for each thing that the policy names and that does not exist yet."""
    with catalog.registry.database.read() as connection:
        owner = history.find_owner(connection, catalog.access, name)
        warnings = list(_missing_baseline(connection, history, owner, policy.baseline))
        # Samples belong to a model, so a bundle's are looked for in each part of its newest release.
        judged: list[tuple[Policy, int | None, str]] = [(policy, owner.id, "")]
        if isinstance(policy, BundlePolicy):
            release = history.by_ref(connection, owner.id, LATEST)
            parts = part_versions(connection, release.id) if release else {}
            judged = [
                (policy.for_part(part), row.model_id, f" for {name}.{part}") for part, row in parts.items()
            ]
            patterns = [
                Policy(run=rules.run or [], scenarios=rules.scenarios) for rules in policy.parts.values()
            ]
            judged = judged or [(each, None, "") for each in (policy, *patterns)]
        for rules, model_id, where in judged:
            warnings += _missing_for_runs(connection, catalog.access, rules, model_id, where)
    return list(dict.fromkeys(warnings))


def _missing_for_runs(
    connection: sa.Connection, access: Access, policy: Policy, model_id: int | None, where: str
) -> Iterator[str]:
    named = [(f"scenarios.{name}", scenario.samples) for name, scenario in policy.scenarios.items()]
    for key, samples in named + [("run", rule.samples) for rule in policy.run]:
        if samples and not (model_id and sample_sets.find_set(connection, model_id, samples)):
            yield f'{key}: there is no sample set "{samples}"{where} yet.'
    for rule in policy.run:
        if rule.runner != LOCAL_RUNNER and not roster.find(connection, rule.runner):
            yield f'run: there is no runner "{rule.runner}".'
        other, _ = split_address(rule.against or "")
        visible = sa.select(models.c.id).where(models.c.name == other, access.visible())
        if other and connection.scalar(visible) is None:
            yield f'run: there is no model "{other}" to compare with yet.'


def _missing_baseline(
    connection: sa.Connection, history: History, owner: Row, baseline: str
) -> Iterator[str]:
    if baseline in (AUTO, PREVIOUS) or history.by_ref(connection, owner.id, baseline):
        return
    own = history.owner_id == owner.id
    if baseline.startswith(BRANCH_PREFIX):
        columns = history.versions.c["branch", "pushed_to", "base_branch"]
        names = sa.union(*(sa.select(column).where(own) for column in columns))
        known = [BRANCH_PREFIX + name for name in connection.scalars(names) if name]
        problem = "no version has come from that branch"
    else:
        aliases = sa.select(history.aliases.c.name).join(history.versions).where(own)
        known = [AUTO, PREVIOUS, *connection.scalars(aliases)]
        problem = "no alias or version has that name"
    if baseline not in known:
        hint = suggestion(baseline, known)
        yield f'baseline: "{baseline}" will fail the rules that need it, since {problem}.{hint}'


def _lock_for_edit(
    connection: sa.Connection, access: Access, history: History, name: str, precondition: Expectation
) -> Row:
    owner = history.find_owner(connection, access, name, lock=True)
    earlier = _stored(history, owner)
    if not precondition(earlier.revision if earlier else None):
        raise Changed(
            "policy_changed",
            "Someone has changed this policy since you read it, so nothing was saved. "
            "Keep a copy of your text, read the policy again, and make your change there.",
        )
    return owner


def _stored(history: History, owner: Row) -> StoredPolicy | None:
    if owner.policy is None:
        return None
    return StoredPolicy.of(msgspec.convert(owner.policy, history.policy_type), owner.policy_text)
