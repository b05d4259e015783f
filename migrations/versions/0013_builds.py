"""Gives each build of a version a row of its own, and makes `auto` the baseline of a policy that names none."""

import json
from collections import defaultdict
from datetime import timedelta

import sqlalchemy as sa
import xxhash
import yaml
from alembic import op

revision = "0013"
down_revision = "0012"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME = sa.DateTime(timezone=True)
KINDS = (
    ("model", "versions", "builds", "recorded_verdicts", "acceptances"),
    ("bundle", "releases", "release_builds", "release_verdicts", "release_acceptances"),
)


def upgrade():
    connection = op.get_bind()
    for noun, versions, builds, verdicts, acceptances in KINDS:
        fill_builds(connection, noun, versions, create_builds(noun, versions, builds))
        op.execute(
            f"UPDATE {builds} SET verdict = (SELECT verdict FROM {verdicts} WHERE version_id = {builds}.version_id)"
        )
        op.drop_index(f"ix_{versions}_{noun}_id_merged_at", versions)
        for column in ("merged_at", "last_origin", "barred"):
            op.drop_column(versions, column)
        convert_acceptances(acceptances, builds)
        op.add_column(f"{noun}s", sa.Column("policy_baseline", sa.Text))
        default_to_auto(connection, f"{noun}s")


def create_builds(noun, versions, name):
    def reference(column, table):
        key = sa.ForeignKey(f"{table}.id", ondelete="CASCADE", name=f"fk_{name}_{column}")
        return sa.Column(column, ID, key, nullable=False)

    table = op.create_table(
        name,
        sa.Column("id", ID),
        reference(f"{noun}_id", f"{noun}s"),
        reference("version_id", versions),
        *(sa.Column(column, sa.Text) for column in ("commit", "branch", "pull_request", "base_branch")),
        *(sa.Column(column, sa.Boolean, nullable=False) for column in ("is_fix", "pending", "excluded")),
        sa.Column("unattended_for", sa.Text),
        sa.Column("verdict", sa.Text),
        sa.Column("pushed_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name=f"pk_{name}"),
        sqlite_autoincrement=True,
    )
    for columns in (["version_id"], ["unattended_for"], [f"{noun}_id", "branch", "id"]):
        op.create_index(f"ix_{name}_{'_'.join(columns)}", name, columns)
    return table


def fill_builds(connection, noun, versions, builds):
    """Adds each version's first build and those that pushed it again, all in the order of their times."""
    derived_from = "derived_from" if noun == "model" else "NULL"
    query = sa.text(
        f'SELECT id, {noun}_id AS owner_id, "commit", branch, pull_request, base_branch, pushed_to, last_origin, '
        f"barred, created_at, merged_at, {derived_from} AS derived_from FROM {versions} ORDER BY id"
    )
    rows = connection.execute(query.columns(created_at=TIME, merged_at=TIME)).all()
    branches = defaultdict(set)
    for row in rows:
        branches[row.owner_id].update(filter(None, (row.branch, row.base_branch, row.pushed_to)))
    timed = []
    for row in rows:
        last = first = (row.branch, row.pull_request, row.base_branch)
        if row.last_origin is not None:
            last = tuple(
                json.loads(row.last_origin).get(key) for key in ("branch", "pull_request", "base_branch")
            )
        later = later_branches(connection, noun, row.id, branches[row.owner_id]) if row.pushed_to else []
        merged_at = row.merged_at or row.created_at
        for origin in dict.fromkeys([first, *((branch, None, None) for branch in later), last]):
            time = row.created_at if origin == first else merged_at
            build = {
                f"{noun}_id": row.owner_id,
                "version_id": row.id,
                "commit": row.commit,
                **dict(zip(("branch", "pull_request", "base_branch"), origin, strict=True)),
                "is_fix": row.derived_from is not None and row.last_origin is None,
                "pending": False,
                "excluded": bool(row.barred),
                "pushed_at": merged_at + timedelta(microseconds=1) if origin == last else time,
            }
            timed.append((time, build))
    if timed:
        connection.execute(builds.insert(), [build for _, build in sorted(timed, key=lambda each: each[0])])


def later_branches(connection, noun, version_id, known):
    """Returns the branches that pushed the version again. For a model, only their hashes were stored."""
    if noun == "bundle":
        query = sa.text("SELECT branch FROM release_branches WHERE version_id = :id")
        return sorted(connection.scalars(query, {"id": version_id}))
    query = sa.text("SELECT term FROM search_terms WHERE version_id = :id")
    terms = set(connection.scalars(query, {"id": version_id}))
    digests = {branch: xxhash.xxh3_64_digest(f"later_branch\0{branch}".encode()) for branch in known}
    return sorted(branch for branch in known if int.from_bytes(digests[branch], "big", signed=True) in terms)


def convert_acceptances(table, builds):
    for column in ("build_id", "merged_in"):
        op.add_column(table, sa.Column(column, ID))
    for column in ("lasting", "before_completion"):
        op.add_column(table, sa.Column(column, sa.Boolean))
    op.execute(
        f"UPDATE {table} SET lasting = (breaches IS NOT NULL AND baseline_fingerprint IS NOT NULL), "
        f"build_id = (SELECT min(id) FROM {builds} WHERE version_id = {table}.version_id)"
    )
    # One whose base branch has since had a verdict with its reason was merged there.
    connection = op.get_bind()
    owner = "model_id" if builds == "builds" else "bundle_id"
    lasting = sa.text(
        f"SELECT a.id, a.reason, a.build_id, b.{owner} AS owner_id, b.base_branch FROM {table} a "
        f"JOIN {builds} b ON b.id = a.build_id WHERE a.lasting AND b.base_branch IS NOT NULL"
    )
    later = sa.text(
        f"SELECT id, verdict FROM {builds} WHERE {owner} = :owner_id AND branch = :base_branch AND id > :build_id "
        "AND pull_request IS NULL AND NOT excluded AND verdict IS NOT NULL ORDER BY id"
    )
    for acceptance in connection.execute(lasting).mappings().all():
        for build_id, verdict in connection.execute(later, dict(acceptance)).all():
            if any(
                each.get("accepted_because") == acceptance["reason"]
                for each in json.loads(verdict)["results"]
            ):
                update = sa.text(f"UPDATE {table} SET merged_in = :build_id WHERE id = :id")
                connection.execute(update, {"build_id": build_id, "id": acceptance["id"]})
                break
    op.drop_column(table, "baseline_fingerprint")


def default_to_auto(connection, owners):
    """A stored policy has its defaults written out, so only its text says whether its author chose `previous`."""
    query = sa.text(f"SELECT id, policy, policy_text FROM {owners} WHERE policy IS NOT NULL")
    update = sa.text(f"UPDATE {owners} SET policy = :policy, policy_baseline = :baseline WHERE id = :id")
    for owner_id, stored, text in connection.execute(query).all():
        policy = json.loads(stored)
        try:
            keys = json.loads(text)
        except ValueError:
            keys = yaml.load(text, yaml.BaseLoader)
        if policy["baseline"] == "previous" and "baseline" not in map(str.lower, keys):
            policy["baseline"] = "auto"
        connection.execute(
            update, {"policy": json.dumps(policy), "baseline": policy["baseline"], "id": owner_id}
        )
