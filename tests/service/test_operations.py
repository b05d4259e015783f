import gzip
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from onnxray.db import tables
from onnxray.modelfile.archives import write_member
from onnxray.registry.versions import files
from tests.service.conftest import WAYS, running
from tests.service.rig import Rig, begin_upload, read_answer
from tests.service.samples import chain, dense, digest
from tests.service.test_bundles import release
from tests.support.cases import CASES
from tests.support.servers import alive, eventually
from tests.support.stack import Stack, ok, refused, unique

LONG_AGO = datetime.now(UTC) - timedelta(days=31)


@pytest.fixture(scope="module", params=WAYS)
def strict(request, tmp_path_factory):
    limits = {
        "max_upload_bytes": "100kB",
        "max_unpacked_bytes": "1MB",
        "max_files": 2,
        "max_nodes": 50,
        "max_depth": 1,
    }
    limits |= {"max_queue": 2, "job_seconds": 10, "job_memory_bytes": "2GB", "stall_seconds": 2}
    with running(request, tmp_path_factory.mktemp("strict"), retention_days=30, **limits) as rig:
        yield rig


def test_the_upload_limit_holds_exactly(strict, name):
    def padded(size):
        return dense(note="x" * (size - len(dense(note="x" * 20_000)) + 20_000))

    assert strict.upload(name, padded(100_000))["summary"]["file_bytes"] == 100_000
    assert "100 kB" in refused(strict.send(name, padded(100_001)), 413, "limit_exceeded")
    refused(
        strict.request("POST", f"/models/{name}/versions", data=iter([padded(100_001)])),
        413,
        "limit_exceeded",
    )
    assert "HTTP/1.1 413" in read_answer(begin_upload(strict, name, b"", "Content-Length: 99999999999"))


def test_the_limits_on_files(strict, name):
    assert "1.00 MB" in refused(
        strict.send(name, gzip.compress(dense(note="x" * 2_000_000))), 422, "limit_exceeded"
    )
    assert "2 files" in refused(strict.send(name, dense(), {"a": b"", "b": b""}), 422, "limit_exceeded")
    assert strict.upload(name, dense(), {"a": b""})["status"] == "succeeded"


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (lambda: chain(51), "limit_exceeded", "50"),
        (lambda: CASES["nested_subgraphs"]().content, "limit_exceeded", "nest"),
        (lambda: dense(note="fault:hold"), "limit_exceeded", "ONNXRAY_JOB_SECONDS"),
        (lambda: dense(note="fault:memory"), "limit_exceeded", "ONNXRAY_JOB_MEMORY_BYTES"),
        (lambda: dense(note="fault:bug"), "internal_error", "ZeroDivisionError"),
    ],
    ids=["nodes", "depth", "time", "memory", "bug"],
)
def test_a_job_that_cannot_succeed_fails_once(strict, name, content, code, words):
    with strict.holding():
        error = strict.upload(name, content())["error"]
    assert error["code"] == code and words in error["message"]
    assert strict.metric("onnxray_job_retries_total") == 0
    assert strict.metric("onnxray_job_failures_total", code=code) >= 1
    assert strict.upload(name, chain(50))["status"] == "succeeded"


def test_a_full_queue_says_when_to_come_back(strict, name):
    with strict.holding():
        strict.submit("fault:hold")
        strict.held_child()
        paths = [strict.submit(), strict.submit()]
        response = strict.send(name, dense())
        gauges = [
            strict.metric(f"onnxray_{each}") for each in ("queue_depth", "jobs_running", "queue_age_seconds")
        ]
    refused(response, 429, "queue_full")
    assert int(response.headers["Retry-After"]) > 0
    assert gauges[:2] == [2, 1] and 0 < gauges[2] < 60
    strict.ended(paths[-1])
    assert strict.upload(name, dense())["version"] == "1"


def test_a_stalled_upload_is_ended(strict, name):
    assert '"code":"upload_stalled"' in read_answer(
        begin_upload(strict, name, dense(), "Content-Length: 9000")
    )
    eventually(lambda: not strict.scratch_folders())
    with socket.create_connection(("127.0.0.1", strict.port), timeout=60) as half_a_request:
        half_a_request.sendall(b"GET /heal")
        assert half_a_request.recv(1) == b""


def test_retention_keeps_reports_and_whatever_is_aliased_or_shared(strict, name):
    contents = {"old": dense(), "aliased": dense(), "shared": dense()}
    for label, content in contents.items():
        strict.upload(name, content, version=label)
    strict.upload(name, dense())  # The baseline.
    strict.upload(unique(), contents["shared"])
    ok(strict.request("PUT", f"/models/{name}/aliases/production", json={"version": "aliased"}), 200)
    with strict.registry.database.write() as connection:
        aged = tables.versions.update().where(tables.versions.c.label.in_(contents))
        connection.execute(aged.values(files_since=LONG_AGO))
    eventually(lambda: digest(contents["old"]) not in strict.stored_digests())
    assert {digest(contents["aliased"]), digest(contents["shared"])} <= strict.stored_digests()

    old = f"/models/{name}/versions/old"
    assert [each["files_kept"] for each in strict.items(f"/models/{name}/versions")] == [
        True,
        False,
        True,
        False,
    ]
    refused(strict.request("GET", f"{old}/files/model.onnx"), 410, "files_dropped")
    refused(strict.request("POST", f"{old}/reanalyze"), 410, "files_dropped")
    assert strict.get("/diff", base=f"{name}@old", head=f"{name}@production")["identical"]
    assert strict.request("GET", f"{old}/graph.onnx").ok
    assert ok(strict.send(name, contents["old"], version="old"), 200)["files_kept"]
    assert ok(strict.request("POST", f"{old}/reanalyze?wait=60"), 200)["error"] is None


def test_retention_keeps_the_parts_of_a_release_that_has_an_alias(strict, name):
    for label in ("kept-release", "old-release", "baseline"):
        release(strict, name, {"a.onnx": dense()}, version=label)
    ok(strict.request("PUT", f"/bundles/{name}/aliases/production", json={"version": "kept-release"}), 200)
    with strict.registry.database.write() as connection:
        aged = tables.versions.update().where(tables.versions.c.label.endswith("-release"))
        connection.execute(aged.values(files_since=LONG_AGO))
    eventually(lambda: not strict.get(f"/models/{name}.a/versions/old-release")["files_kept"])
    assert strict.get(f"/models/{name}.a/versions/kept-release")["files_kept"]


def test_a_failed_reanalysis_leaves_the_report(strict, name):
    content = dense()
    version = strict.upload(name, content)
    strict.registry.storage.delete(digest(content))
    again = ok(strict.request("POST", version["links"]["self"] + "/reanalyze?wait=60"), 200)
    assert (again["status"], again["error"]["code"], again["summary"]) == (
        "succeeded",
        "file_missing",
        version["summary"],
    )
    refused(strict.request("GET", version["links"]["files"] + "/model.onnx"), 410, "file_missing")


def test_a_file_being_uploaded_survives_the_deletion_of_its_last_user(strict, name):
    content = dense()
    strict.upload(name, content)
    with files.stored(strict.registry, [write_member("m", [content], strict.folder / "m")]):
        ok(strict.request("DELETE", f"/models/{name}"), 204)
        eventually(lambda: strict.count(tables.file_holds) == 1)
        assert digest(content) in strict.stored_digests()
    # The upload never became a version, as if its process had died.
    with strict.registry.database.write() as connection:
        connection.execute(tables.file_holds.update().values(expires_at=LONG_AGO))
    eventually(lambda: digest(content) not in strict.stored_digests())


def test_stalled_uploads_and_waiting_callers_do_not_stop_reads(tmp_path):
    with (
        Rig(tmp_path, web_threads=8) as rig,
        ThreadPoolExecutor(20) as pool,
        ExitStack() as stack,
        rig.holding(),
    ):
        path = rig.submit("fault:hold")
        waiters = [pool.submit(rig.get, path, wait=150) for _ in range(20)]
        for _ in range(20):
            stack.enter_context(begin_upload(rig, "stalled", dense(), "Content-Length: 9000000"))
        # Of 8 threads, 3 may wait and 3 may transfer.
        eventually(lambda: sum(waiter.done() for waiter in waiters) == 17)
        eventually(lambda: len(rig.events("POST /api/v1/models/stalled/versions")) == 17)
        for url in (f"{rig.url}/healthz", f"{rig.url}/readyz", "/models", path):
            ok(rig.request("GET", url, timeout=20), 200)
        refused(rig.send("other", dense()), 429, "too_many_transfers")
        (rig.folder / "release").touch()
        assert [waiter.result()["status"] for waiter in waiters].count("succeeded") == 3


def test_logs_tie_a_job_to_its_request(service, name):
    service.request("POST", f"/models/{name}/versions?wait=60", data=dense(), headers={"X-Request-Id": name})
    (job,) = eventually(
        lambda: [each for each in service.events("Stored the result") if each["request_id"] == name]
    )
    (request,) = service.events(f"POST /api/v1/models/{name}/versions")
    assert (request["request_id"], request["status"], request["role"]) == (name, 201, "web")
    assert (job["version"], job["attempt"], job["role"], type(job["job_id"])) == (
        f"{name}@1",
        1,
        "worker",
        int,
    )


def test_metrics_add_up_across_processes(service, name):
    def figures():
        requests = service.metric("onnxray_http_requests_total", endpoint="health.healthz")
        return requests, service.metric("onnxray_jobs_total"), service.metric("onnxray_job_seconds_count")

    eventually(lambda: not service.count(tables.jobs))
    before = figures()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: service.request("GET", f"{service.url}/healthz"), range(80)))
        list(pool.map(lambda _: service.upload(name, dense()), range(4)))
    for _ in range(5):  # Whichever process answers.
        assert figures() == (before[0] + 80, before[1] + 4, before[2] + 4)
    assert ok(service.request("GET", f"{service.url}/readyz"), 200)["status"] == "ok"


def test_stopping_lets_uploads_and_jobs_end(tmp_path):
    with Rig(tmp_path) as rig, ThreadPoolExecutor(1) as pool:
        content = dense()
        with rig.holding():
            path = rig.submit("fault:hold")
            rig.held_child()
            waiter = pool.submit(rig.get, path, wait=150)
            upload = begin_upload(rig, "late", content[:9], f"Content-Length: {len(content)}")
            eventually(lambda: len(rig.scratch_folders()) == 2)
            family = psutil.Process(rig.supervisor.pid).children(recursive=True)
            rig.supervisor.send_signal(signal.SIGINT)
            assert waiter.result(60)["status"] == "running"
            upload.sendall(content[9:])
            assert read_answer(upload).startswith("HTTP/1.1 202")
        assert rig.supervisor.wait(60) == 0 and not any(map(alive, family))
        assert len(rig.events("Stored the result")) == 1 and "Traceback" not in rig.log()
        rig.serve()
        assert rig.get("/models/late/versions/1", wait=60)["status"] == "succeeded"


def test_a_job_that_outlasts_the_grace_is_handed_back(tmp_path):
    with Rig(tmp_path, shutdown_seconds=1, lease_seconds=600) as rig:
        with rig.holding():
            path = rig.submit("fault:hold")
            family = [rig.held_child(), *psutil.Process(rig.supervisor.pid).children(recursive=True)]
            rig.supervisor.kill()  # The parts take that as a request to stop.
            eventually(lambda: not any(map(alive, family)))
        rig.serve()
        assert rig.ended(path)["status"] == "succeeded"
        assert rig.metric("onnxray_job_retries_total", cause="handed_back") == 1


@pytest.mark.parametrize(
    ("arguments", "environment", "words"),
    [
        (["serve", "--port", "{taken}"], {}, "Cannot listen on 127.0.0.1"),
        (["serve", "--port", "0"], {"ONNXRAY_MAX_FILES": "many"}, "ONNXRAY_MAX_FILES must be a whole number"),
        (["worker"], {}, "onnxray migrate"),
        (
            ["migrate"],
            {"ONNXRAY_DATABASE_URL": "postgresql://a:hunter2@127.0.0.1:{closed}/b"},
            "database cannot",
        ),
        (
            ["migrate"],
            {"ONNXRAY_DATABASE_URL": "postgresql://a:hunter2@127.0.0.1:x/b"},
            "ONNXRAY_DATABASE_URL",
        ),
    ],
)
def test_a_command_that_cannot_start_says_why(tmp_path, arguments, environment, words):
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ports = {"taken": taken.getsockname()[1], "closed": closed.getsockname()[1]}
        environment = {name: value.format(**ports) for name, value in environment.items()}
        ended = Stack(tmp_path).run(*(each.format(**ports) for each in arguments), **environment)
    assert ended.returncode == 1 and words in ended.stderr
    assert not re.search("Traceback|hunter2", ended.stderr)
