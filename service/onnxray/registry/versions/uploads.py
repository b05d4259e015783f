"""Turn received files into a version with a queued job."""

import hashlib
from dataclasses import dataclass, field, replace

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import models, version_files, versions
from onnxray.modelfile.archives import ModelFiles
from onnxray.registry import lookup, names
from onnxray.registry.access.rights import Access
from onnxray.registry.core import Registry
from onnxray.registry.errors import Conflict
from onnxray.registry.gates import pushes
from onnxray.registry.gates.baselines import predecessor
from onnxray.registry.gates.histories import MODELS
from onnxray.registry.gates.pushes import Origin
from onnxray.registry.lookup import Row
from onnxray.registry.records import ReplacedFigures, Version
from onnxray.registry.reports.analyses import enqueue_analysis
from onnxray.registry.reports.parts import Parts
from onnxray.registry.runs import requests, sample_sets
from onnxray.registry.scenarios import figures
from onnxray.registry.search import terms
from onnxray.registry.versions import completion, edits, files, labels
from onnxray.registry.versions.replacements import replaced_figures
from onnxray.report.findings import Finding
from onnxray.report.input_sizes import InputSizes


@dataclass(frozen=True)
class Upload:
    model: str
    content: ModelFiles
    label: str | None = None
    commit: str | None = None
    origin: Origin = field(default_factory=Origin)
    build_url: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    sizes: InputSizes = field(default_factory=InputSizes)
    samples: str | None = None
    run: bool = True
    derived_from: str | None = None


def check_names(access: Access, model: str, label: str | None = None) -> None:
    names.check_model_name(model)
    access.require_model(model)
    if label is not None:
        names.check_label(label)


def accept(
    registry: Registry, access: Access, upload: Upload
) -> tuple[Version, bool, ReplacedFigures | None]:
    """Returns the version, whether it is new, and any figures that it loses. The files and job are then durable."""
    check_names(access, upload.model, upload.label)
    with files.stored(registry, upload.content.files) as holder, registry.write() as connection:
        replaced = _figures_to_replace(connection, upload)
        version_id, created = add_version(connection, upload)
        files.keep(connection, holder)
        version = lookup.load_version(connection, version_id)
    return version, created, replaced


def add_version(connection: sa.Connection, upload: Upload) -> tuple[int, bool]:
    """Returns the version's id, and whether it is new. The caller holds its files in storage."""
    fingerprint = fingerprint_of(upload.content)
    model = edits.lock_or_create_model(connection, upload.model)
    if upload.samples is not None:
        sample_sets.require_set(connection, model.id, upload.samples)
    earlier = _earlier(connection, model, upload)
    if earlier is not None and earlier.fingerprint == fingerprint:
        _repeat(connection, earlier, upload)
        return earlier.id, False
    replaced = earlier if upload.label else None
    if replaced is not None and replaced.outcome != "failed":
        if not completion.completes(connection, replaced, upload.content):
            raise _label_taken(connection, model, replaced)
        upload = _with_details_of(replaced, upload)
    return _create(connection, model, upload, fingerprint, replaced), True


def fingerprint_of(content: ModelFiles) -> str:
    """Returns one digest of all the files. The model file's name and the way of packing make no difference."""
    data = sorted((member.name, member.sha256) for member in content.data)
    return hashlib.sha256(msgspec.json.encode([content.model.sha256, data])).hexdigest()


def _earlier(connection: sa.Connection, model: Row, upload: Upload) -> Row | None:
    """Returns the version that this upload may be a retry of."""
    if upload.label:
        return lookup.version_by_label(connection, model.id, upload.label, lock=True)
    fingerprint = fingerprint_of(upload.content)
    same = pushes.same_build(connection, MODELS, model.id, upload.commit, fingerprint, upload.origin)
    if same is None or upload.derived_from not in (None, same.derived_from):
        return None
    return lookup.version_by_id(connection, same.id, lock=True)


def _figures_to_replace(connection: sa.Connection, upload: Upload) -> ReplacedFigures | None:
    if not upload.sizes:
        return None
    earlier = _earlier(connection, edits.lock_or_create_model(connection, upload.model), upload)
    if earlier is None or earlier.fingerprint != fingerprint_of(upload.content):
        return None
    if earlier.sizes == upload.sizes:
        return None
    return replaced_figures(lookup.load_version(connection, earlier.id), earlier.sizes, upload.sizes)


def _repeat(connection: sa.Connection, version: Row, upload: Upload) -> None:
    """Updates a version that was uploaded again. It regains dropped files, and may get a branch, sizes or samples."""
    if version.files_since is None:
        edits.update_version(connection, version.id, files_since=now(connection))
    if branch := pushes.later_branch(version, upload.origin):
        terms.add_terms(
            connection, version.id, {terms.later_branch_term(branch), *terms.prefix_terms(branch)}
        )
    pushed = pushes.repeated_push(version, upload.origin, now(connection))
    edits.update_version(connection, version.id, **pushed)
    if upload.samples is not None:
        edits.update_version(connection, version.id, samples=upload.samples)
    requests.forget_untried(connection, version.id)
    figures.forget_failures(connection, version.id)
    if upload.sizes and upload.sizes != version.sizes:
        edits.requeue(connection, version, upload.sizes)


def _create(
    connection: sa.Connection, model: Row, upload: Upload, fingerprint: str, replaced: Row | None
) -> int:
    label = upload.label or _next_label(connection, model)
    moved_aliases = [] if replaced is None else _free_label(connection, replaced)
    labels.check_label_is_free(connection, MODELS, model, label)
    time = now(connection)
    sizes = upload.sizes or _inherited_sizes(connection, model, upload.origin)
    insert = sa.insert(versions).values(
        model_id=model.id,
        label=label,
        sha256=upload.content.model.sha256,
        fingerprint=fingerprint,
        commit=upload.commit,
        **pushes.first_push(upload.origin),
        samples=upload.samples,
        run_on_arrival=upload.run,
        build_url=upload.build_url,
        derived_from=upload.derived_from,
        tags=upload.tags,
        sizes=sizes,
        created_at=time,
        files_since=time,
    )
    version_id: int = connection.execute(insert.returning(versions.c.id)).scalar_one()
    rows = [
        {"position": position, "path": file.name, "sha256": file.sha256, "size": file.size}
        for position, file in enumerate(upload.content.files)
    ]
    connection.execute(sa.insert(version_files).values(version_id=version_id), rows)
    labels.restore_aliases(connection, MODELS, moved_aliases, version_id)
    found_by = terms.upload_terms(model.name, label, upload.commit, upload.origin.branch, upload.tags)
    terms.store_terms(connection, version_id, found_by, from_report=False)
    enqueue_analysis(connection, version_id)
    edits.update_model(
        connection,
        model.id,
        next_number=labels.next_number_after(model, label, upload.commit),
        version_count=models.c.version_count + 1,
        sizes=model.sizes if upload.origin.pull_request else sizes,
        updated_at=time,
    )
    return version_id


def _inherited_sizes(connection: sa.Connection, model: Row, origin: Origin) -> InputSizes:
    before = predecessor(connection, model.id, origin)
    sizes: InputSizes = model.sizes if before is None else before.sizes
    return sizes if before is None else sizes.without(_unused_sizes(connection, before))


def _unused_sizes(connection: sa.Connection, version: Row) -> list[str]:
    """Returns the names of the sizes that its analysis had no use for."""
    if not version.sizes or version.analysed_at is None:
        return []
    findings: list[Finding] = Parts(connection, version.id).section("findings")
    return [place.name for finding in findings if finding.code == "unknown_dim" for place in finding.places]


def _next_label(connection: sa.Connection, model: Row) -> str:
    number = model.next_number
    while lookup.version_by_ref(connection, model.id, str(number)) is not None:
        number += 1
    return str(number)


def _label_taken(connection: sa.Connection, model: Row, version: Row) -> Conflict:
    advice = "Use another label, or delete that version."
    if completion.lacks_data(connection, version):
        advice = f"{completion.ADVICE} Or use another label."
    return Conflict(
        "version_exists",
        f"{model.name}@{version.label} exists with other bytes, and a version never changes. {advice}",
    )


def _with_details_of(version: Row, upload: Upload) -> Upload:
    """Returns the upload that completes a version, with whatever it leaves out taken from that version."""
    origin = upload.origin
    if not (origin.branch or origin.pull_request):
        origin = replace(pushes.last_origin(version), gated=origin.gated or bool(version.barred))
    return replace(
        upload,
        origin=origin,
        commit=upload.commit or version.commit,
        build_url=upload.build_url or version.build_url,
        tags=version.tags | upload.tags,
        sizes=upload.sizes or version.sizes,
        samples=upload.samples or version.samples,
    )


def _free_label(connection: sa.Connection, version: Row) -> list[Row]:
    """Frees the version's label, and returns the aliases that pointed there."""
    moved = labels.aliases_of(connection, MODELS, version)
    edits.remove_version(connection, version)
    return moved
