from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from onnxray.db import Database, tables
from onnxray.db.migrate import SchemaError, check_schema, migrate, migrations_folder
from onnxray.settings import Settings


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


def test_a_newer_schema_is_left_alone(database):
    migrate(database)
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    for step in (migrate, check_schema):
        with pytest.raises(SchemaError, match="newer release"):
            step(database)
