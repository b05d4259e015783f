"""An accepted upload keeps its files, however late a delete of the same files takes effect."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from onnxray.db import tables
from onnxray.db.migrate import migrate
from onnxray.modelfile.archives import ModelFiles, write_member
from onnxray.registry import Registry
from onnxray.registry.access import Access
from onnxray.registry.versions import edits, files, uploads
from onnxray.settings import Settings
from onnxray.storage import StorageError
from tests.service.samples import dense, digest
from tests.support.s3_proxy import S3Proxy
from tests.support.servers import eventually

IDLE_SECONDS = 2
ADMIN = Access(None, "admin")
COLLECT = """
from onnxray.registry import Registry
from onnxray.registry.versions import files
from onnxray.settings import Settings
files.collect(Registry(Settings.from_environment()))
"""


class HeldRequests:
    """Holds the next request of a kind at the proxy, each time that `hold` is called."""

    def __init__(self, proxy):
        self.proxy, self.gates = proxy, []

    def hold(self, method="DELETE"):
        """Returns two events: that the request has arrived, and the one that lets it go on."""
        arrived, go_on = threading.Event(), threading.Event()

        def intercept(asked, _path):
            if asked == method and not arrived.is_set():
                arrived.set()
                go_on.wait(60)

        self.proxy.intercept = intercept
        self.gates.append(go_on)
        return arrived, go_on

    def close(self):
        for gate in self.gates:
            gate.set()


@pytest.fixture
def proxy(s3):
    with S3Proxy(s3) as proxy:
        yield proxy


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def held(proxy, pool):
    with closing(HeldRequests(proxy)) as held:
        yield held


@pytest.fixture
def registry(postgres, s3, proxy, tmp_path, monkeypatch):
    """On S3 behind the proxy, and on PostgreSQL, which ends a transaction that idles for two seconds."""
    for variable in [name for name in os.environ if name.startswith(("AWS_", "ONNXRAY_"))]:
        monkeypatch.delenv(variable)
    urls = {"ONNXRAY_DATABASE_URL": postgres.new_database(), "ONNXRAY_STORAGE_URL": s3.new_url()}
    for variable, value in (proxy.environment | urls | {"ONNXRAY_DATA_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(variable, value)
    registry = Registry(Settings.from_environment())
    migrate(registry.database)
    timeout = f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_SECONDS}s'"
    sa.event.listen(registry.database.engine, "begin", lambda connection: connection.exec_driver_sql(timeout))
    yield registry
    registry.database.engine.dispose()


def upload(registry, model, contents):
    with registry.storage.scratch.folder() as folder:
        members = [write_member(f"f{n}", [each], folder / f"f{n}") for n, each in enumerate(contents)]
        uploads.accept(registry, ADMIN, uploads.Upload(model, ModelFiles(members[0], members[1:])))


def delete_all(registry):
    """Leaves the files for a collector."""
    with registry.database.write() as connection:
        files.let_go_of_versions(connection, sa.true())
        connection.execute(sa.delete(tables.models))


def collect_all(registry):
    while files.collect(registry):
        pass


def holds(registry):
    with registry.database.read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(tables.file_holds))


def assert_whole(registry, contents):
    with registry.storage.scratch.folder() as folder:
        for content in contents:
            assert registry.storage.fetch(digest(content), folder).read_bytes() == content
            with closing(registry.storage.open(digest(content))) as stream:
                assert stream.read() == content


def test_a_reupload_amid_slow_deletes_keeps_all_its_files(registry, proxy, pool, s3):
    contents = [dense() for _ in range(12)]
    upload(registry, "a", contents)
    delete_all(registry)
    proxy.intercept = lambda method, _: time.sleep(0.3) if method == "DELETE" else None
    sweepers = [pool.submit(collect_all, registry) for _ in range(2)]
    eventually(lambda: "DELETE" in proxy.passed_on)
    upload(registry, "a", contents)
    failures = [sweeper.exception() for sweeper in sweepers]
    assert_whole(registry, contents)
    assert failures == [None, None]

    proxy.intercept = lambda *_: None
    delete_all(registry)
    collect_all(registry)
    assert (s3.keys(registry.settings.storage_url), holds(registry)) == (set(), 0)


def test_a_delete_that_hangs_keeps_neither_its_caller_nor_any_upload_waiting(registry, held, pool):
    contents, others = [dense()], [dense()]
    upload(registry, "a", contents)
    arrived, go_on = held.hold()
    deleting = pool.submit(edits.delete_model, registry, ADMIN, "a")
    assert arrived.wait(30)
    with registry.database.read() as connection:
        locks = (
            "SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database WHERE locktype = 'advisory'"
        )
        assert connection.exec_driver_sql(f"{locks} AND datname = current_database()").scalar() == 0
    upload(registry, "other", others)
    upload(registry, "a", contents)
    deleting.result(20)
    go_on.set()
    eventually(lambda: holds(registry) == 0)
    assert_whole(registry, contents + others)


def test_the_delete_of_a_killed_sweeper_arrives_after_another_has_taken_over(registry, proxy, held, s3):
    contents = [dense()]
    upload(registry, "a", contents)
    delete_all(registry)
    arrived, go_on = held.hold()
    with subprocess.Popen([sys.executable, "-c", COLLECT]) as sweeper:
        arrived.wait(60)
        sweeper.kill()
    collect_all(registry)
    assert arrived.is_set() and s3.keys(registry.settings.storage_url) == set()
    upload(registry, "a", contents)
    go_on.set()
    eventually(lambda: proxy.passed_on.count("DELETE") == 2)
    assert_whole(registry, contents)

    delete_all(registry)
    collect_all(registry)
    assert s3.keys(registry.settings.storage_url) == set()


def test_deletes_of_two_generations_both_arrive_late(registry, held, pool):
    contents, sweepers = [dense()], []
    upload(registry, "a", contents)
    for _ in range(2):
        delete_all(registry)
        arrived, _ = held.hold()
        sweepers.append(pool.submit(collect_all, registry))
        assert arrived.wait(30)
        upload(registry, "a", contents)
    held.close()
    for sweeper in sweepers:
        sweeper.result()
    assert_whole(registry, contents)


def test_an_upload_overtakes_a_sweeper_that_has_chosen_its_file(registry, held, pool):
    contents = [dense()]
    upload(registry, "a", contents)
    delete_all(registry)
    arrived, go_on = held.hold("GET")
    sweeper = pool.submit(collect_all, registry)
    assert arrived.wait(30)
    upload(registry, "a", contents)
    go_on.set()
    sweeper.result()
    assert_whole(registry, contents)


def test_a_delete_that_was_answered_with_an_error_may_still_take_effect(registry, proxy):
    contents = [dense()]
    upload(registry, "a", contents)
    delete_all(registry)
    answers = iter([504] * 3)
    proxy.intercept = lambda method, _: next(answers, None) if method == "DELETE" else None
    for _ in range(3):
        with pytest.raises(StorageError):
            files.collect(registry)
    assert holds(registry) == 2  # The expired hold, and one notice for all three failures.
    collect_all(registry)
    upload(registry, "a", contents)
    registry.storage.delete(digest(contents[0]))
    assert_whole(registry, contents)


def test_a_frozen_delete_on_disk_and_sqlite(tmp_path, pool, monkeypatch):
    registry, contents = Registry(Settings(data_dir=tmp_path)), [dense()]
    migrate(registry.database)
    upload(registry, "a", contents)
    delete_all(registry)
    delete, paths = registry.storage.delete, []

    def delete_after_a_reupload(*which):
        pool.submit(upload, registry, "a", contents).result(20)
        paths.append(registry.storage.fetch(digest(contents[0]), tmp_path))
        delete(*which)

    monkeypatch.setattr(registry.storage, "delete", delete_after_a_reupload)
    collect_all(registry)
    assert [path.read_bytes() for path in paths] == contents
    assert_whole(registry, contents)
    registry.database.engine.dispose()


@pytest.mark.parametrize(("kind", "kept"), [("analysis", True), ("diff", False)])
def test_retention_waits_only_for_a_job_that_reads_the_files(tmp_path, kind, kept):
    registry, content = Registry(Settings(data_dir=tmp_path, retention_days=1)), dense()
    migrate(registry.database)
    upload(registry, "a", [content])
    with registry.database.write() as connection:
        connection.execute(sa.update(tables.versions).values(files_since=datetime(2000, 1, 1, tzinfo=UTC)))
        connection.execute(sa.update(tables.jobs).values(kind=kind))
        connection.execute(sa.update(tables.builds).values(excluded=True))  # A baseline would be kept anyway.
    files.drop_old_files(registry)
    collect_all(registry)
    assert bool(registry.storage.generations(digest(content))) == kept
    registry.database.engine.dispose()
