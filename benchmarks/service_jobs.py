"""From an upload to its stored report: for a real model, for huge graphs, and for many small models."""

import contextlib
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import RELEASE, Row, model_path, onnx_tool_command, release_source, scratch, timed
from benchmarks.service_uploads import curl, forget
from benchmarks.synthetic import chain_model
from onnxray.text.units import format_bytes
from tests.service.samples import dense
from tests.support.servers import Postgres, Redis, eventually
from tests.support.stack import Stack, ok

_SMALL_MODELS = 200
_ROUNDS = 3


class _Cost(NamedTuple):
    time: float  # Seconds from being queued to being stored.
    memory: int  # The largest resident set of the worker or its child.


def rows() -> list[Row]:
    with scratch() as folder, Postgres() as postgres, Redis() as redis:
        growth = _huge_graphs(folder, postgres, redis)
        one, two = (_throughput(folder / str(count), postgres, redis, count) for count in (1, 2))
        what = f"Throughput of {_SMALL_MODELS} queued small models, two workers"
        ratio = f"{two / one:.2f} times, on {psutil.cpu_count()} cores shared with PostgreSQL"
        scaling = Row(
            what, f"{two:.0f} a second", f"one worker: {one:.0f} a second", ratio, "report it", None
        )
        return [_minilm(folder / "minilm"), *growth, scaling]


def _minilm(folder: Path) -> Row:
    path = model_path("minilm")
    peer = onnx_tool_command(path, batch_size=1, sequence_length=128)
    posts, peers = [], []
    with Stack(folder) as stack:
        stack.upload("warm-up", dense())
        stack.request("DELETE", "/models/warm-up")
        for _ in range(7):
            peers.append(timed(lambda: subprocess.run(peer, check=True, capture_output=True)))
            posts.append(
                timed(lambda: curl(stack, path, query="wait=60&dim=batch_size=1&dim=sequence_length=128"))
            )
            assert stack.get("/models/bench/versions/1")["summary"]["node_count"] == 637
            forget(stack)
    ours, beside = statistics.median(posts), statistics.median(peers)
    return Row(
        "MiniLM from POST to stored report",
        f"{ours:.2f} s",
        f"onnx-tool as a process: {beside:.2f} s",
        f"{beside / ours:.2f} times as fast",
        "faster",
        ours < beside,
    )


def _huge_graphs(folder: Path, postgres: Postgres, redis: Redis) -> list[Row]:
    """100,000 nodes beside 10,000, and beside an earlier commit, which runs as a service of its own."""
    small, large = (chain_model(folder / f"{nodes}.onnx", nodes) for nodes in (10_000, 100_000))
    with (
        Redis() as other_redis,
        Stack(folder / "today", database_url=postgres.new_database(), broker_url=redis.url) as today,
        Stack(
            folder / "release",
            environment=release_source(),
            database_url=postgres.new_database(),
            broker_url=other_redis.url,
        ) as release,
    ):
        today.upload("warm-up", dense())
        release.upload("warm-up", dense())
        cases = [(today, small), (today, large), (release, large)]
        rounds = [
            [_analyse_and_store(stack, f"chain-{path.stem}-{number}", path) for stack, path in cases]
            for number in range(_ROUNDS)
        ]
    found = []
    for figure, show in (("time", lambda seconds: f"{seconds:.2f} s"), ("memory", format_bytes)):
        of_small, of_large, of_release = (
            statistics.median(getattr(cost, figure) for cost in costs) for costs in zip(*rounds, strict=True)
        )
        for name, beside, most in (("10,000 nodes", of_small, 12), (f"commit {RELEASE}", of_release, 1.1)):
            found.append(
                Row(
                    f"Analyse and store 100,000 nodes, {figure}",
                    show(of_large),
                    f"{name}: {show(beside)}",
                    f"{of_large / beside:.2f} times",
                    f"at most {most} times",
                    of_large <= most * beside,
                )
            )
    return found


def _analyse_and_store(stack: Stack, model: str, path: Path) -> _Cost:
    (worker,) = [
        each for each in psutil.Process(stack.supervisor.pid).children() if "worker" in each.cmdline()
    ]
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        uploading = pool.submit(stack.upload, model, path)
        while not uploading.done():
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, *(each.memory_info().rss for each in (worker, *worker.children())))
            time.sleep(0.02)
    version = uploading.result()
    assert version["status"] == "succeeded", version
    return _Cost(_seconds_between(version["created_at"], version["analysed_at"]), peak)


def _throughput(folder: Path, postgres: Postgres, redis: Redis, workers: int) -> float:
    urls = {"database_url": postgres.new_database(), "broker_url": redis.url}
    with contextlib.closing(Stack(folder, auth="open", **urls)) as stack:
        stack.run("migrate")
        stack.wait_until_up(stack.start("web", "--port", str(stack.port)))
        for _ in range(_SMALL_MODELS):
            ok(stack.send("small", dense()), 202)
        for _ in range(workers):
            stack.start("worker")
        stack.get("/models/small/versions/latest", wait=170)
        eventually(lambda: stack.get("/versions", status="succeeded", limit=1)["total"] == _SMALL_MODELS)
        times = sorted(version["analysed_at"] for version in stack.items("/versions"))
    steady = times[_SMALL_MODELS // 5 :]  # By then every worker has started.
    return (len(steady) - 1) / _seconds_between(steady[0], steady[-1])


def _seconds_between(start: str, end: str) -> float:
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()
