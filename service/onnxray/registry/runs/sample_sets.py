"""A model's sample sets. The files are in storage, beside the models."""

import re
from contextlib import closing
from datetime import datetime
from typing import IO

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import sample_sets
from onnxray.modelfile.archives import Member
from onnxray.modelfile.sniff import HEAD_BYTES
from onnxray.registry import lookup, names
from onnxray.registry.catalog import Catalog
from onnxray.registry.errors import Gone, Invalid, NotFound
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.runs import attachments
from onnxray.registry.versions import files
from onnxray.report.base import Record
from onnxray.report.structure import Summary
from onnxray.samples import SamplesError, SampleSummary, check_fit, describe_samples
from onnxray.samples.extensions import extension_of
from onnxray.storage import MissingFileError
from onnxray.text.cleaning import clean_text
from onnxray.text.suggestions import suggestion

# The names that `onnxray push` gives. Such a set is deleted once no version uses it.
PUSHED_NAME = "^push-[0-9a-f]{16}$"


class SampleSet(Record):
    name: str
    case_count: int
    bytes: int
    sha256: str
    created_at: datetime


class SampleArray(Record):
    name: str
    dtype: str
    shape: list[int] | None


class SampleSetDetails(SampleSet):
    arrays: list[SampleArray]  # Of the first case.
    notes: list[str]  # How the arrays would be converted for the newest version, or why they do not fit it.


def list_sets(catalog: Catalog, model: str) -> list[SampleSet]:
    columns = sample_sets.c["name", "case_count", "size", "sha256", "created_at"]
    with catalog.registry.database.read() as connection:
        own = sample_sets.c.model_id == MODELS.find_owner(connection, catalog.access, model).id
        return [
            SampleSet(*row) for row in connection.execute(sa.select(*columns).where(own).order_by("name"))
        ]


def get_set(catalog: Catalog, model: str, name: str) -> SampleSetDetails:
    with catalog.registry.database.read() as connection:
        row = require_set(connection, MODELS.find_owner(connection, catalog.access, model).id, name)
    summary = msgspec.json.decode(row.summary, type=SampleSummary)
    try:
        notes = _fit_newest(catalog, model, summary)
    except Invalid as error:
        notes = [error.detail]
    arrays = [SampleArray(each.name, each.dtype, each.shape) for each in summary.cases[0].arrays]
    return SampleSetDetails(row.name, row.case_count, row.size, row.sha256, row.created_at, arrays, notes)


def open_set(catalog: Catalog, model: str, name: str) -> tuple[str, IO[bytes]]:
    """Returns the extension that suits the set's file, and its content."""
    with catalog.registry.database.read() as connection:
        row = require_set(connection, MODELS.find_owner(connection, catalog.access, model).id, name)
    storage, summary = catalog.registry.storage, msgspec.json.decode(row.summary, type=SampleSummary)
    try:
        with closing(storage.open(row.sha256)) as stream:
            extension = extension_of(stream.read(HEAD_BYTES), summary)
        return extension, storage.open(row.sha256)
    except MissingFileError:
        raise Gone("file_missing", "Storage no longer has these samples. Upload them again.") from None


def put_set(catalog: Catalog, model: str, name: str, file: Member, *, must_fit: bool) -> bool:
    """Stores the file as a sample set, and creates the model if need be. Returns whether the name is new."""
    try:
        summary = describe_samples(file.path)
    except SamplesError as error:
        raise Invalid("invalid_samples", clean_text(str(error))) from error
    if must_fit:
        _fit_newest(catalog, model, summary)
    with files.stored(catalog.registry, [file]) as holder, catalog.registry.database.write() as connection:
        model_id = MODELS.lock_or_create_owner(connection, model).id
        earlier = find_set(connection, model_id, name)
        # Other content gets a new id, by which a gate tells that an earlier run no longer counts.
        if earlier is None or earlier.sha256 != file.sha256:
            remove_set(connection, model_id, name)
            values = {"sha256": file.sha256, "size": file.size, "case_count": summary.case_count}
            insert = sa.insert(sample_sets).values(
                model_id=model_id, name=name, created_at=now(connection), **values
            )
            connection.execute(insert.values(summary=msgspec.json.encode(summary).decode()))
        elif re.fullmatch(PUSHED_NAME, name):  # A version that uses it is on its way.
            connection.execute(
                sa.update(sample_sets).where(_named(model_id, name)).values(created_at=now(connection))
            )
        files.keep(connection, holder)
    return earlier is None


def delete_set(catalog: Catalog, model: str, name: str) -> None:
    with catalog.registry.database.write() as connection:
        model_id = MODELS.find_owner(connection, catalog.access, model, lock=True).id
        require_set(connection, model_id, name)
        remove_set(connection, model_id, name)
    files.collect_now(catalog.registry)


def find_set(connection: sa.Connection, model_id: int, name: str) -> lookup.Row | None:
    return connection.execute(sa.select(sample_sets).where(_named(model_id, name))).first()


def require_set(connection: sa.Connection, model_id: int, name: str) -> lookup.Row:
    row = find_set(connection, model_id, name)
    if row is None:
        known = connection.scalars(sa.select(sample_sets.c.name).where(sample_sets.c.model_id == model_id))
        raise NotFound(
            "samples_not_found", f"There is no sample set {name[:200]!r}.{suggestion(name, known)}"
        )
    return row


def check_name(catalog: Catalog, model: str, name: str) -> None:
    MODELS.check_names(catalog.access, model)
    names.check_label(name, "A sample set's name")


def check_fits(row: lookup.Row, interface: Summary, subject: str) -> None:
    """Raises Invalid, naming the input and what it takes, unless the stored set fits a version."""
    _fit(msgspec.json.decode(row.summary, type=SampleSummary), interface, subject)


def _fit_newest(catalog: Catalog, model: str, summary: SampleSummary) -> list[str]:
    try:
        newest = catalog.version(model, names.LATEST)
    except NotFound:
        return []
    return _fit(summary, newest.summary, newest.subject) if newest.summary else []


def _fit(summary: SampleSummary, interface: Summary, subject: str) -> list[str]:
    try:
        return [clean_text(note) for note in check_fit(summary, interface.inputs, interface.outputs)]
    except SamplesError as error:
        raise Invalid(
            "samples_do_not_fit", clean_text(f"The samples do not fit {subject}. {error}")
        ) from error


def remove_set(connection: sa.Connection, model_id: int, name: str) -> None:
    files.let_go_of_digests(connection, sa.select(sample_sets.c.sha256).where(_named(model_id, name)))
    connection.execute(sa.delete(sample_sets).where(_named(model_id, name)))
    attachments.drop_of_samples(connection, model_id, name)


def _named(model_id: int, name: str) -> sa.ColumnElement[bool]:
    return (sample_sets.c.model_id == model_id) & (sample_sets.c.name == name)
