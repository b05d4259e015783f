"""Whether reads slow down as a history or a model grows. Times are of whole HTTP requests, on PostgreSQL."""

import hashlib
import statistics
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial

import psycopg
import requests

from benchmarks.harness import Row, model_path, scratch, timed
from benchmarks.synthetic import chain_model
from onnxray.registry.search import hash_term, upload_terms
from tests.support.servers import Postgres, Redis
from tests.support.stack import Stack

_MODELS = 10
_REQUESTS = 200
_COPIED = (
    "outcome, sha256, fingerprint, tags, sizes, summary, finding_counts, format_version, analyser_version"
)

# Wherever a filter gives a full page in the larger history, it does in the smaller one too.
_HISTORY_READS = {
    "a version": "/models/model-3/versions/503",
    "the latest version": "/models/model-3/versions/latest",
    "models": "/models",
    "a model's versions": "/models/model-3/versions",
    "the last page of all versions": "/versions?cursor=102",
    "a model's figures over time": "/models/model-3/history",
    "search by a common operator": "/versions?op_type=MatMul",
    "search by a rare operator": "/versions?op_type=GridSample",
    "search by verdict": "/versions?target=tensorrt&verdict=runs",
    "search by commit": f"/versions?commit={hashlib.sha1(b'503').hexdigest()[:7]}",
    "search by text": "/versions?q=release",
    "search by date": "/versions?since=2020-01-01",
    "search by status": "/versions?status=succeeded",
    "a model's versions on a branch": "/models/model-3/versions?branch=main",
    "a model's versions with an operator": "/models/model-3/versions?op_type=MatMul",
    "search by two operators": "/versions?op_type=MatMul&op_type=Erf",
    "search by operator and branch": "/versions?op_type=Erf&branch=release",
}
_NODE_READS = {
    "in order": "offset=500",
    "sorted by MACs": "sort=-macs",
    "sorted by name": "sort=name&offset=500",
    "of one operator": "op_type=Softmax",
    "of one module": "module=stage.0",
    "by part of the name": "q=scores",
}


def rows() -> list[Row]:
    with scratch() as folder, Postgres() as postgres, ExitStack() as running:
        stacks = []
        for count in (1_000, 100_000):
            urls = {"database_url": postgres.new_database(), "broker_url": running.enter_context(Redis()).url}
            stack = running.enter_context(Stack(folder / str(count), sweep_seconds=5, **urls))
            stack.upload("model-1", model_path("minilm"))
            fill(urls["database_url"], count)
            stack.upload("chain", chain_model(folder / "chain.onnx", count), version="nodes")
            stacks.append(stack)
        pages = {name: f"/models/chain/versions/nodes/nodes?{query}" for name, query in _NODE_READS.items()}
        return [
            *_compare(stacks, "With 100,000 versions", "with 1,000", _HISTORY_READS, 2),
            *_compare(stacks, "A page of 100,000 nodes", "of 1,000", pages, 3),
        ]


def fill(database_url: str, count: int) -> None:
    """Copy the one version's row and search terms, as if it had been uploaded that often. Not its report."""
    with psycopg.connect(database_url, autocommit=True) as database:
        database.execute("SET session_replication_role = replica")  # Skips the checks of foreign keys.
        database.execute(
            "INSERT INTO models (name, next_number, version_count, sizes, created_at, updated_at) "
            f"SELECT 'model-' || n, 1, 0, sizes, now(), now() FROM models, generate_series(2, {_MODELS}) n"
        )
        database.execute(f"UPDATE models SET version_count = {count // _MODELS}")
        database.execute("CREATE TEMPORARY TABLE uploads (id int, model int, commit text, branch text)")
        with database.cursor().copy("COPY uploads FROM STDIN") as copy:
            for upload in _uploads(count):
                copy.write_row(upload)
        database.execute(
            f"INSERT INTO versions (model_id, label, commit, branch, created_at, analysed_at, {_COPIED}) "
            f"SELECT model, u.id, u.commit, u.branch, now(), now(), {_COPIED} FROM versions, uploads u ORDER BY u.id"
        )
        database.execute(
            "INSERT INTO search_terms SELECT term, id, true FROM search_terms, uploads WHERE from_report ORDER BY id"
        )
        with database.cursor().copy("COPY search_terms (term, version_id, from_report) FROM STDIN") as copy:
            for number, model, commit, branch in _uploads(count):
                rare = {hash_term("op_type", "GridSample")} if number % (count // 5) == 0 else set()
                for each in upload_terms(f"model-{model}", str(number), commit, branch, {}) | rare:
                    copy.write_row((each, number, False))
        database.execute("VACUUM ANALYZE")


def _uploads(count: int) -> Iterator[tuple[int, int, str, str]]:
    for number in range(2, count + 1):
        commit = hashlib.sha1(str(number).encode()).hexdigest()
        yield number, (number - 1) % _MODELS + 1, commit, "main" if number % 7 else "release"


def _compare(
    stacks: list[Stack], what: str, beside: str, paths: Mapping[str, str], goal: int
) -> Iterator[Row]:
    with requests.Session() as session:
        for name, path in paths.items():
            reads = [partial(_read, session, f"{stack.url}/api/v1{path}") for stack in stacks]
            # In turn, to share any noise.
            samples = [[timed(read) for read in reads] for _ in range(_REQUESTS)]
            small, large = (statistics.quantiles(times, n=20)[-1] for times in zip(*samples, strict=True))
            yield Row(
                f"{what}: {name}, p95",
                f"{large * 1000:.1f} ms",
                f"{beside}: {small * 1000:.1f} ms",
                f"{large / small:.2f} times",
                f"at most {goal} times",
                large <= goal * small,
            )


def _read(session: requests.Session, url: str) -> None:
    response = session.get(url)
    assert response.ok and not response.content.startswith(b'{"items":[]'), url
