"""Every accepted upload ends in exactly one stored result, whatever dies meanwhile."""

import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from onnxray.db import tables
from tests.service.conftest import WAYS, running
from tests.service.rig import Rig, begin_upload
from tests.service.samples import dense, digest
from tests.support.servers import S3, Postgres, Redis, alive, eventually, kill_tree
from tests.support.stack import ok, refused

LEASE = 4


@pytest.fixture(scope="module", params=WAYS)
def rig(request, tmp_path_factory):
    with running(request, tmp_path_factory.mktemp("resilience"), lease_seconds=LEASE) as rig:
        yield rig


def readiness(rig):
    return rig.request("GET", f"{rig.url}/readyz").json()["checks"]


def test_the_analysis_child_is_killed(rig):
    with rig.holding():
        path = rig.submit("fault:hold")
        rig.held_child().kill()
    assert rig.ended(path)["status"] == "succeeded"
    rig.assert_one_result_each()


def test_a_worker_is_killed(rig):
    with rig.holding():
        paths = [rig.submit("fault:hold"), rig.submit()]
        child = rig.held_child()
        child.parent().kill()
        eventually(lambda: not alive(child))
    assert [rig.ended(path)["status"] for path in paths] == ["succeeded"] * 2
    rig.assert_one_result_each()


def test_a_long_analysis_keeps_its_lease(rig):
    with rig.holding():
        path = rig.submit("fault:hold")
        child = rig.held_child()
        time.sleep(LEASE * 1.5)
        assert alive(child) and rig.get(path)["status"] == "running"
    rig.assert_one_result_each()


def test_a_worker_that_wakes_after_its_lease_changes_nothing(rig):
    with rig.holding():
        path = rig.submit("fault:hold")
        sleeper = rig.held_child().parent()
        # So that it is not frozen in the middle of a write.
        with rig.registry.database.write() as connection:
            connection.execute(tables.jobs.select().with_for_update())
            sleeper.suspend()
            eventually(lambda: sleeper.status() == psutil.STATUS_STOPPED)
            # A renewal that waits for this lock would inherit it.
            if connection.dialect.name == "postgresql":
                time.sleep(0.5)
                connection.exec_driver_sql("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE NOT granted")
    other = rig.start("worker")
    try:
        stored = rig.ended(path)
    finally:
        kill_tree(other)
        sleeper.resume()
    rig.ended(rig.submit())
    assert rig.get(path) == stored and stored["status"] == "succeeded"
    rig.assert_one_result_each()


def test_the_web_server_is_killed(rig, name):
    with rig.holding():
        path = rig.submit("fault:hold")
        with begin_upload(rig, name, dense(note="x" * (3 << 20)), "Content-Length: 9000000"):
            eventually(lambda: list(rig.data_dir.glob("files/scratch/work-*/model")))
            for process in rig.parts("web"):
                process.kill()
    assert rig.ended(path)["status"] == "succeeded"
    refused(rig.request("GET", f"/models/{name}"), 404, "model_not_found")
    eventually(lambda: not rig.scratch_folders())
    rig.assert_one_result_each()


def test_everything_is_killed_amid_uploads(rig):
    def submit_until_cut_off():
        with pytest.raises(OSError):
            while True:
                rig.submit()

    with rig.holding(), ThreadPoolExecutor(3) as pool:
        first = len(rig.accepted)
        rig.submit("fault:hold")
        rig.held_child()
        senders = [pool.submit(submit_until_cut_off) for _ in range(3)]
        eventually(lambda: len(rig.accepted) > first + 10)
        kill_tree(rig.supervisor)
    for sender in senders:
        sender.result()
    rig.serve()
    # An upload may have been committed just before its answer was lost.
    stored = [f"/models/{each['model']}/versions/1" for each in rig.items("/versions")]
    rig.accepted += set(stored) - set(rig.accepted)
    assert {rig.ended(path)["status"] for path in rig.accepted[first:]} == {"succeeded"}
    rig.assert_one_result_each()


def test_a_file_that_kills_the_child_every_time(rig):
    retries = rig.metric("onnxray_job_retries_total", cause="crashed")
    poison, next_one = rig.submit("fault:segfault"), rig.submit()
    error = rig.ended(poison)["error"]
    assert (
        error["code"] == "analysis_crashed"
        and "3 times" in error["message"]
        and "signal 11" in error["message"]
    )
    assert rig.metric("onnxray_job_retries_total", cause="crashed") == retries + 2
    assert rig.ended(next_one)["status"] == "succeeded"
    rig.assert_one_result_each()


def test_storage_is_full(rig, name):
    """The kernel refuses the write, as on a full disk."""
    web = eventually(lambda: rig.parts("web")[1:])[0]
    before = rig.stored_digests()
    web.rlimit(resource.RLIMIT_FSIZE, (30 << 20, resource.RLIM_INFINITY))
    try:
        refused(rig.send(name, dense(note="x" * (40 << 20))), 507, "storage_full")
    finally:
        web.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    refused(rig.request("GET", f"/models/{name}"), 404, "model_not_found")
    assert (rig.stored_digests(), rig.scratch_folders()) == (before, [])
    rig.submit()
    rig.assert_one_result_each()


def test_storage_fails_between_two_files(rig, name):
    taken = {key[:2] for key in rig.stored_digests()} | {path.name for path in rig.data_dir.glob("files/??")}
    content = dense()
    data = next(each for each in iter(dense, None) if digest(each)[:2] not in taken | {digest(content)[:2]})
    obstacle = rig.data_dir / "files" / digest(data)[:2]
    obstacle.write_text("A file stands where its folder should go.")
    refused(rig.send(name, content, {"w.bin": data}), 503, "storage_unavailable")
    obstacle.unlink()
    refused(rig.request("GET", f"/models/{name}"), 404, "model_not_found")
    eventually(lambda: digest(content) not in rig.stored_digests())


@pytest.mark.long
class TestAcrossMachines:
    """Web, worker and sweeper share no folder, and each server is theirs alone."""

    @pytest.fixture(scope="class")
    @staticmethod
    def site(tmp_path_factory):
        with Postgres() as postgres, Redis() as redis, S3() as s3:
            urls = {
                "database_url": postgres.new_database(),
                "broker_url": redis.url,
                "storage_url": s3.new_url(),
            }
            rig = Rig(
                tmp_path_factory.mktemp("machines"), s3.environment, auth="open", lease_seconds=LEASE, **urls
            )
            try:
                assert rig.run("migrate").returncode == 0
                worker = rig.start("worker", "--data-dir", "worker")
                rig.start("sweeper", "--data-dir", "sweeper")
                rig.wait_until_up(rig.start("web", "--port", str(rig.port), "--data-dir", "web"))
                rig.ended(rig.submit())
                yield SimpleNamespace(rig=rig, worker=worker, postgres=postgres, redis=redis, s3=s3, **urls)
            finally:
                rig.close()

    @pytest.mark.parametrize("fault", ["stopped", "frozen"])
    def test_redis_is_out(self, site, fault):
        rig = site.rig
        with getattr(site.redis, fault)():
            paths = [rig.submit(), rig.submit()]
            assert readiness(rig) == {"database": "ok", "storage": "ok", "broker": "failing"}
            assert rig.get(paths[0])["status"] == "queued"
        assert [rig.ended(path)["status"] for path in paths] == ["succeeded"] * 2
        rig.assert_one_result_each()

    def test_redis_is_out_as_a_job_ends(self, site):
        """That is when a worker acknowledges the job's message."""
        rig, log = site.rig, site.rig.folder / "log"
        failures = log.read_text().count("Couldn't ack")
        with rig.holding():
            path = rig.submit("fault:hold")
            rig.held_child()
            site.redis.stop()
        try:
            assert rig.ended(path)["status"] == "succeeded"
            eventually(lambda: log.read_text().count("Couldn't ack") > failures)
        finally:
            site.redis.start()
        assert rig.ended(rig.submit())["status"] == "succeeded"
        rig.assert_one_result_each()

    def test_redis_is_flushed(self, site):
        rig = site.rig
        with rig.holding(), site.redis.client() as client:
            rig.submit("fault:hold")
            rig.held_child()
            paths = [rig.submit() for _ in range(3)]
            assert client.llen("onnxray-analyses") >= 3
            client.flushall()
        assert [rig.ended(path)["status"] for path in paths] == ["succeeded"] * 3
        rig.assert_one_result_each()

    def test_postgresql_is_restarted(self, site, name):
        rig = site.rig
        with rig.holding():
            paths = [rig.submit("fault:hold"), rig.submit()]
            child = rig.held_child()
            site.postgres.stop()
        try:
            eventually(lambda: not alive(child))  # Its result has nowhere to go.
            response = rig.send(name, dense())
            refused(response, 503, "database_unavailable")
            assert response.headers["Retry-After"] and readiness(rig)["database"] == "failing"
            ok(rig.request("GET", f"{rig.url}/healthz"), 200)
        finally:
            site.postgres.start()
        assert [rig.ended(path)["status"] for path in paths] == ["succeeded"] * 2
        rig.assert_one_result_each()

    def test_s3_is_out(self, site, name):
        rig = site.rig
        site.worker.send_signal(signal.SIGSTOP)
        content = dense()
        try:
            path = rig.submit()
            site.s3.stop()
        finally:
            site.worker.send_signal(signal.SIGCONT)
        try:
            refused(rig.send(name, content), 503, "storage_unavailable")
            assert readiness(rig)["storage"] == "failing"
            # More often than a crash is forgiven.
            eventually(lambda: rig.metric("onnxray_job_retries_total", cause="handed_back") > 3)
        finally:
            site.s3.start()
        version = rig.ended(path)
        assert version["status"] == "succeeded"
        assert digest(rig.request("GET", f"{path}/files/model.onnx").content) == version["sha256"]
        assert site.s3.keys(site.storage_url) == {each["sha256"] for each in rig.items("/versions")}
        rig.assert_one_result_each()
