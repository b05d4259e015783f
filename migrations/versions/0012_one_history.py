"""Gives every policy a text and a real baseline, and gives a release the acceptances of its parts."""

import json

import sqlalchemy as sa
import yaml
from alembic import op

revision = "0012"
down_revision = "0011"

# The defaults of the policies that have no text, which 0.1.0 stored.
DEFAULTS = {"baseline": "previous", "level": "fail", "allow_partial": False}


def upgrade():
    connection = op.get_bind()
    complete_policies(connection)
    copy_acceptances_of_parts(connection)


def complete_policies(connection):
    query = sa.text("SELECT id, policy, policy_text FROM models WHERE policy IS NOT NULL")
    update = sa.text("UPDATE models SET policy = :policy, policy_text = :text WHERE id = :id")
    for model_id, stored, text in connection.execute(query).all():
        policy = json.loads(stored)
        if policy.get("baseline") == "null":  # 0.1.0 stored this for " null", and read it as the default.
            policy["baseline"] = "previous"
        elif text:
            continue
        text = text or yaml.safe_dump(without_defaults(policy), sort_keys=False, default_flow_style=None)
        connection.execute(update, {"id": model_id, "policy": json.dumps(policy), "text": text})


def without_defaults(value):
    if isinstance(value, dict):
        return {
            key: without_defaults(given)
            for key, given in value.items()
            if given not in (None, [], {}, DEFAULTS.get(key))
        }
    return [without_defaults(given) for given in value] if isinstance(value, list) else value


def copy_acceptances_of_parts(connection):
    """A part's acceptance used to pass its release. The copy keeps that release passing, and shows in its list."""
    query = sa.text(
        "SELECT acceptances.id, release_id, name, rules FROM acceptances "
        "JOIN release_parts ON release_parts.version_id = acceptances.version_id ORDER BY acceptances.id"
    )
    insert = sa.text(
        "INSERT INTO release_acceptances (version_id, rules, reason, accepted_by, created_at) "
        "SELECT :release, :rules, reason, accepted_by, created_at FROM acceptances WHERE id = :id"
    )
    for acceptance_id, release_id, part, rules in connection.execute(query).all():
        renamed = json.dumps([f"{part}:{rule}" for rule in json.loads(rules)])
        connection.execute(insert, {"id": acceptance_id, "release": release_id, "rules": renamed})
