"""Fixes a version. The job's child edits and verifies, and the worker then stores the files that it wrote."""

import hashlib
from pathlib import Path

import sqlalchemy as sa

from onnxray.registry import Registry
from onnxray.registry.fixes import (
    FIX,
    FinishedFix,
    WrittenFile,
    in_storage,
    lock_result_model,
    request_of,
    store_fix,
)
from onnxray.registry.jobs.records import Claim
from onnxray.registry.records import Failure
from onnxray.registry.reports.team_targets import find_target
from onnxray.running import RunLimits
from onnxray.samples import SamplesError
from onnxray_workers.kind import Context, Kind, Task, register
from onnxray_workers.kinds.run import limits


def prepare(context: Context) -> Task[FinishedFix]:
    settings = context.registry.settings
    with context.registry.database.read() as connection:
        request = request_of(connection, int(context.claim.job.key))
    target = None if request.target is None else find_target(context.registry, request.target)
    model = context.fetch_model(context.claim.version_id)
    samples = None if request.samples is None else context.fetch_samples(request.samples)

    def fix() -> FinishedFix | Failure:
        # Here in the child, since onnx-ir would add half a second and tens of megabytes to every worker.
        from onnxray.fixing import OptionsError, fix_model

        folder = context.folder / "fixed"
        folder.mkdir()
        try:
            result = fix_model(
                model(),
                request.options,
                folder,
                target=target,
                samples=samples,
                samples_name=request.samples,
                limits=RunLimits(settings.run_seconds, settings.run_memory_bytes),
            )
        except (OptionsError, SamplesError) as error:
            return Failure("invalid_parameter", str(error))
        paths = [result.path, *result.data.values()] if result.path else []
        return FinishedFix(result.fix, [_described(path) for path in paths])

    return fix


def store(_: Registry, connection: sa.Connection, claim: Claim, result: FinishedFix | Failure) -> None:
    store_fix(connection, int(claim.job.key), result)


def lock_model(connection: sa.Connection, claim: Claim, result: FinishedFix | Failure) -> None:
    lock_result_model(connection, int(claim.job.key), result)


def _described(path: Path) -> WrittenFile:
    with path.open("rb") as file:
        return WrittenFile(str(path), path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


register(
    Kind(
        FIX,
        prepare,
        FinishedFix,
        store,
        limits,
        remedy="ask for the fix again",
        put_files=in_storage,
        lock_model=lock_model,
    )
)
