"""What a kind of job consists of. Each module in `kinds/` registers one or more."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from onnxray.registry import Registry, lookup
from onnxray.registry.catalog import files_dropped, files_of
from onnxray.registry.errors import deleted
from onnxray.registry.jobs import results
from onnxray.registry.jobs.records import Claim
from onnxray.registry.records import Failure
from onnxray.registry.reports.computing import take_snapshot
from onnxray.registry.runs import sample_sets
from onnxray.running import Model
from onnxray.settings import Settings

R = TypeVar("R")

# The work itself. It runs in a child process, which must touch neither the database nor the broker.
Task = Callable[[], R | Failure]


@dataclass(frozen=True)
class JobLimits:
    seconds: float
    memory_bytes: int


@dataclass(frozen=True)
class Context:
    """What a kind's `prepare` is given: the job, the registry, and a folder to fetch files into."""

    registry: Registry
    claim: Claim
    folder: Path  # Empty, and removed when the job ends.
    # The task may call it, to have the kind's `store_progress` keep something before the job ends.
    send_progress: Callable[[bytes], None] = lambda _: None

    def fetch_files(self, version_id: int) -> tuple[Path, dict[str, Path]]:
        """Returns where the model is, and where each data file is by its name. They are for reading only."""
        with self.registry.database.read() as connection:
            files = files_of(connection, version_id)
        if not files:
            raise deleted()
        model, *data = files
        fetch = self.registry.storage.fetch
        model_path = fetch(model.sha256, self.folder)
        return model_path, {file.path: fetch(file.sha256, self.folder) for file in data}

    def fetch_model(self, version_id: int) -> Callable[[], Model]:
        """Returns a function that makes the model, so that its report is decoded in the child."""
        with self.registry.database.read() as connection:
            version = lookup.load_version(connection, version_id)
            snapshot = take_snapshot(connection, version_id)
        if not version.files_kept:
            raise files_dropped()
        path, data = self.fetch_files(version_id)
        return lambda: Model(path, data, snapshot.report(), version.subject)

    def fetch_samples(self, name: str) -> Path:
        assert self.claim.model_id is not None
        with self.registry.database.read() as connection:
            samples = sample_sets.require_set(connection, self.claim.model_id, name)
        return self.registry.storage.fetch(samples.sha256, self.folder)


def default_limits(settings: Settings) -> JobLimits:
    return JobLimits(settings.job_seconds, settings.job_memory_bytes)


def keep_result(_: Registry, connection: sa.Connection, claim: Claim, result: Any) -> None:
    """Stores a `Result` where `results.ask` finds it."""
    results.store(connection, claim.job, result)


def no_files(_: Registry, result: R) -> AbstractContextManager[R]:
    return nullcontext(result)


@dataclass(frozen=True)
class Kind(Generic[R]):
    name: str
    # Runs in the worker: reads the database, fetches files, and returns the task.
    prepare: Callable[[Context], Task[R]]
    result: type[R]
    # Runs in the transaction that ends the job.
    store: Callable[[Registry, sa.Connection, Claim, R | Failure], None] = keep_result
    limits: Callable[[Settings], JobLimits] = default_limits
    remedy: str = "ask again"  # What to do once the cause of a failure is mended.
    # Runs in the worker, outside any transaction, to put files that the child wrote into storage.
    # `store` is called within it, with the result that it gives.
    put_files: Callable[[Registry, R], AbstractContextManager[R]] = no_files
    # Locks any model that `store` changes. It runs in the same transaction, before the job's version is locked.
    lock_model: Callable[[sa.Connection, Claim, R | Failure], None] = lambda *_: None
    # Runs in a transaction of its own, on what the task sent. Of several that are waiting, it gets the last.
    store_progress: Callable[[sa.Connection, Claim, bytes], None] = lambda *_: None


KINDS: dict[str, Kind[Any]] = {}


def register(kind: Kind[Any]) -> None:
    KINDS[kind.name] = kind
