import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from click.testing import CliRunner

from onnxray import logs
from onnxray.cli.main import cli
from onnxray.db import Database, tables
from onnxray.db.migrate import SchemaError, check_schema, migrate, migrations_folder
from onnxray.registry import Access, search
from onnxray.registry.records import Window
from onnxray.settings import Settings
from tests.service.samples import dense
from tests.support.stack import Stack

WHEN = datetime(2026, 1, 31, tzinfo=UTC)


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    database = Database(Settings(data_dir=tmp_path, database_url=url))
    yield database
    database.engine.dispose()


def test_the_code_names_the_newest_migration():
    assert ScriptDirectory(str(migrations_folder())).get_heads() == [tables.REVISION]


def test_migrations_give_the_declared_schema(database):
    with pytest.raises(SchemaError, match="onnxray migrate"):
        check_schema(database)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(migrate, [database] * 2))
    check_schema(database)
    with database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
        for table in tables.metadata.sorted_tables:  # Which alembic does not compare.
            key = sa.inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()


def upgrade_to(database, revision):
    with database.write() as connection:
        options = config.Config(attributes={"connection": connection})
        options.set_main_option("script_location", str(migrations_folder()))
        command.upgrade(options, revision)


def insert(connection, table, **values):
    """Adds a row, with something of the right type in each required column that is not given."""
    filler = {"sizes": {}, "tags": {}, "unused_sizes": [], "created_at": WHEN, "updated_at": WHEN}
    for column in table.c:
        if not column.nullable and column.name not in values:
            values[column.name] = filler.get(column.name, "x" if isinstance(column.type, sa.Text) else 1)
    connection.execute(table.insert().values(values))


def test_versions_stored_with_cut_words_are_found_by_whole_ones(database):
    upgrade_to(database, "0015")
    commit, many = "9fceb02d0ae598e95dc970b74767f19372d61af8", " ".join(f"w{each}" for each in range(70))
    with database.write() as connection:
        insert(connection, tables.models, id=1, name="efficientnetb0")
        insert(connection, tables.versions, id=1, label="nightly20250115", commit=commit, tags={"a": many})
        insert(connection, tables.versions, id=2, label="nightly20250620", pushed_to="stabilization2")
        search.add_terms(connection, 1, [search.commit_term(commit)])
        search.add_terms(connection, 2, [search.later_branch_term("stabilization2")])
    migrate(database)
    expected = {"efficientnetb0": [2, 1], "efficientnetb7": [], "nightly2025011": [1], "stabilization2": [2]}
    with database.read() as connection:
        for words, ids in (expected | {commit: [1], "w69": [1]}).items():
            query = search.VersionQuery(q=words)
            assert search.find_version_ids(connection, Access(), None, query, Window(9)).items == ids, words


def test_every_policy_gets_a_text_and_a_real_baseline(database):
    limit = {"max": 0, "min": None, "max_increase": "5%", "allow_partial": False, "level": "warn"}
    forbid = [{"code": "dead_node", "op_type": None, "level": "fail"}]
    first = {"baseline": "null", "limits": {"macs": limit}, "targets": [], "forbid": forbid}
    policies = [
        (first, None),
        ({"baseline": "production"}, None),
        ({"baseline": "auto"}, "# Mine\n"),
        (None, None),
    ]
    upgrade_to(database, "0011")
    with database.write() as connection:
        for number, (policy, text) in enumerate(policies):
            insert(connection, tables.models, id=number, name=str(number), policy=policy, policy_text=text)
    migrate(database)
    with database.read() as connection:
        stored = connection.execute(
            sa.select(*tables.models.c["policy", "policy_text"]).order_by(tables.models.c.id)
        )
        assert stored.all() == [
            (
                first | {"baseline": "auto"},
                "limits:\n  macs: {max: 0, max_increase: 5%, level: warn}\nforbid:\n- {code: dead_node}\n",
            ),
            ({"baseline": "production"}, "{baseline: production}\n"),
            *policies[2:],
        ]


def test_a_release_gets_the_acceptances_that_passed_its_parts(database):
    upgrade_to(database, "0011")
    with database.write() as connection:
        for table in (tables.models, tables.bundles):
            insert(connection, table)
        insert(connection, tables.releases, id=7)
        for number in (1, 2):
            insert(connection, tables.versions, id=number, label=str(number))
            accepted = {"reason": f"Reason {number}", "rules": ["limits.macs.max"], "accepted_by": "ci"}
            insert(connection, tables.acceptances, id=number, version_id=number, **accepted)
        insert(connection, tables.release_parts, release_id=7, name="decoder", version_id=2)
    migrate(database)
    with database.read() as connection:
        columns = tables.release_acceptances.c["version_id", "reason", "rules", "accepted_by", "created_at"]
        copied = connection.execute(sa.select(*columns)).all()
        assert copied == [(7, "Reason 2", ["decoder:limits.macs.max"], "ci", WHEN)]
        assert len(connection.execute(sa.select(tables.acceptances)).all()) == 2


def test_an_old_sqlite_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    monkeypatch.setattr(logs, "configure", lambda *_: None)  # It would take over this process's logging.
    result = CliRunner().invoke(cli, ["migrate", "--data-dir", str(tmp_path / "data")])
    assert result.exit_code == 1
    assert "SQLite 3.34.1" in result.stderr and "3.35 or later" in result.stderr
    assert not (tmp_path / "data").exists()


def test_a_newer_schema_is_left_alone(database):
    migrate(database)
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    for step in (migrate, check_schema):
        with pytest.raises(SchemaError, match="newer release"):
            step(database)


@pytest.mark.parametrize(
    "dump", sorted(Path(__file__).with_name("releases").glob("*.sql")), ids=lambda path: path.stem
)
def test_what_a_release_stored_still_opens(tmp_path, dump):
    (tmp_path / "data").mkdir()
    with closing(sqlite3.connect(tmp_path / "data" / "onnxray.sqlite")) as stored:
        stored.executescript(dump.read_text())
    is_first_release = dump.stem == "0.1.0"
    with Stack(tmp_path, run="off" if is_first_release else "on") as stack:
        version = stack.get("/models/dense/versions/production")
        assert version["summary"]["macs"] == 2 * 8 * 4
        links = dict(version["links"])
        if not is_first_release:  # Its policy has a scenario, which needs a file that the dump does not hold.
            assert stack.request("GET", links.pop("check")).json()["code"] == "evidence_lost"
        for url in links.values():
            assert stack.request("GET", url).status_code == 200, url
        assert [node["op_type"] for node in stack.items(version["links"]["nodes"], sort="macs")] == [
            "Relu",
            "MatMul",
        ]
        filters = {"q": "sear", "commit": "bbbbbbb", "tag": "team=search", "op_type": "Relu"}
        for target, verdict in [("ort-cpu-1.20", "runs"), ("npu", "blocked")]:
            found = stack.items("/versions", target=target, verdict=verdict, **filters)
            assert [each["version"] for each in found] == ["2"]
        # The first release did not write an acceptance into the recorded verdict.
        assert stack.get("/models/dense/versions/2/verdict")["passed"] != is_first_release
        assert stack.get("/models/dense/versions/2/check")["results"][0]["status"] == "accepted"
        assert stack.upload("dense", dense(4))["version"] == "3"
        assert stack.get("/diff", base="dense@1", head="dense@3")["identical"]
        if not is_first_release:
            assert_runs_and_their_like_open(stack)


def assert_runs_and_their_like_open(stack):
    first = "/models/dense/versions/1"
    run = stack.get(f"{first}/runs/latest")
    assert (run["samples"], run["outputs"][0]["shape"], run["macs"]) == ("ones", [3, 4], 3 * 8 * 4)
    assert stack.get(f"{first}/runs/latest/profile")["total_ms"] >= 0
    assert stack.get("/models/dense/samples/ones")["arrays"][0]["shape"] == [3, 8]
    assert stack.get("/models/dense/versions/2/scenarios")["items"][0]["summary"]["macs"] == 5 * 8 * 8
    assert stack.get("/models/dense/versions/2/acceptances")["items"][0]["lasting"]
    assert stack.request("GET", "/models/dense/policy?format=text").text.startswith("# Kept as typed.")
    assert stack.get(f"{first}/fixes")["total"] == 1
    assert stack.get("/models/dense-fixed/versions/1")["derived_from"] == "dense@1"
    assert len(stack.get("/bundles/pair/versions/1")["parts"]) == 2
    assert not stack.get("/bundles/pair/versions/1/verdict")["passed"]
