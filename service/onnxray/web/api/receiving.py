"""Streams the upload of a model or a bundle into a scratch folder. Each byte is written and hashed once."""

import itertools
import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import multipart  # type: ignore[import-untyped]
from flask import request
from werkzeug.datastructures import MultiDict

from onnxray.modelfile import archives, sniff
from onnxray.modelfile.archives import ArchiveLimits, Member, ModelFiles
from onnxray.registry.errors import Invalid
from onnxray.settings import Settings
from onnxray.storage.base import disk_errors
from onnxray.text.cleaning import clean_text
from onnxray.web import capacity
from onnxray.web.api import bodies
from onnxray.web.context import current_registry

_LONGEST_FIELD, _MOST_FIELDS = 8192, 1000
_FORM = (
    "Send one part named model and any number named data: curl -F model=@model.onnx -F data=@model.onnx.data"
)
_BUNDLE_FORM = (
    "Send a zip or a tar of the folder, or a form with a `model` part for each model: "
    "curl -F model=@encoder.onnx -F 'model=@int8/encoder.onnx;filename=int8/encoder.onnx'"
)


@dataclass(frozen=True)
class Received:
    content: ModelFiles
    sent_sha256: str  # Of the model as it was sent, which may be an archive.
    fields: MultiDict[str, str]


@dataclass(frozen=True)
class ReceivedFolder:
    members: list[Member]
    is_archive: bool  # An archive's names may start with the folder that was packed.
    sent_sha256: str  # Of the archive, or of the form's first file.
    fields: MultiDict[str, str]


def receive(folder: Path, settings: Settings) -> Received:
    with disk_errors():
        return Receiver.of_request(folder, settings).result()


def receive_folder(folder: Path, settings: Settings) -> ReceivedFolder:
    with disk_errors():
        return _FolderReceiver.of_request(folder, settings).folder_result()


def _check_members(members: list[Member], limits: ArchiveLimits) -> None:
    limits.check(len(members), sum(member.size for member in members))
    name, count = Counter(member.name for member in members).most_common(1)[0]
    if count > 1:
        raise Invalid(
            "invalid_path",
            f"Two files are named {name!r}. Give each its location: -F 'data=@a/w.bin;filename=a/w.bin'",
        )


@dataclass
class Receiver:
    folder: Path
    limits: ArchiveLimits
    model: Member | None = None
    packed: bool = False
    data: list[Member] = field(default_factory=list)
    fields: list[tuple[str, str]] = field(default_factory=list)

    usage = _FORM

    @classmethod
    def of_request(cls, folder: Path, settings: Settings) -> Self:
        """Returns a receiver that has read the request's body."""
        receiver = cls(folder, ArchiveLimits(settings.max_unpacked_bytes, settings.max_files))
        body = bodies.chunks(settings.max_upload_bytes, "ONNXRAY_MAX_UPLOAD_BYTES sets it.")
        boundary = request.mimetype_params.get("boundary")
        if request.mimetype == "multipart/form-data" and boundary:
            receiver.read_form(boundary, body)
        else:
            receiver.read_model(archives.DEFAULT_MODEL_NAME, body)
        return receiver

    def read_form(self, boundary: str, body: Iterator[bytes]) -> None:
        events = _form_events(boundary, body)
        for part in events:
            assert isinstance(part, multipart.MultipartSegment)
            filename = clean_text(part.filename or "")
            if part.name in ("model", "data") or filename:
                self.read_file(str(part.name), filename, _content(events))
            else:
                self._read_field(part.name or "", _content(events))

    def read_file(self, field_name: str, filename: str, content: Iterator[bytes]) -> None:
        if field_name == "model" and self.model is None:
            name = posixpath.basename(filename.replace("\\", "/")) or archives.DEFAULT_MODEL_NAME
            self.read_model(archives.relative_name(name), content)
        elif field_name == "data" and filename:
            self.limits.check(len(self.data) + 2, 0)
            path = self.folder / f"data-{len(self.data)}"
            self.data.append(archives.write_member(archives.relative_name(filename), content, path))
        elif field_name != "data" or any(content):  # A form sends an empty part where no file was chosen.
            raise Invalid("invalid_body", f"The part {field_name[:100]!r} is not expected here. {self.usage}")

    def read_model(self, name: str, content: Iterator[bytes]) -> None:
        head = b""
        while len(head) < sniff.HEAD_BYTES and (chunk := next(content, b"")):
            head += chunk
        self.packed = archives.is_archive(head)
        if not self.packed:
            sniff.check_head(head[: sniff.HEAD_BYTES])
        self.model = archives.write_member(name, itertools.chain([head], content), self.folder / "model")

    def result(self) -> Received:
        if self.model is None:
            raise Invalid("invalid_body", f"The form has no model. {_FORM}")
        inner = (
            archives.unpack(self.model.path, self.folder, self.limits)
            if self.packed
            else ModelFiles(self.model, [])
        )
        content = ModelFiles(inner.model, inner.data + self.data)
        _check_members(content.files, self.limits)
        return Received(content, self.model.sha256, MultiDict(self.fields))

    def _read_field(self, name: str, content: Iterator[bytes]) -> None:
        value = b""
        for chunk in content:
            value += chunk
            if len(value) > _LONGEST_FIELD:
                raise Invalid("invalid_body", f"The field {name[:100]!r} is too long. {self.usage}")
        if len(self.fields) >= _MOST_FIELDS:
            raise Invalid("invalid_body", f"The form has more than {_MOST_FIELDS:,} fields.")
        self.fields.append((name, value.decode(errors="backslashreplace")))


class _FolderReceiver(Receiver):
    """Keeps every file in `data`. Their names say which are models."""

    usage = _BUNDLE_FORM

    def read_model(self, name: str, content: Iterator[bytes]) -> None:
        super().read_model(name, content)
        if not self.packed or self.model is None:
            raise Invalid("invalid_body", f"The body is one model, and this takes a bundle. {_BUNDLE_FORM}")
        self.data.append(self.model)

    def read_file(self, field_name: str, filename: str, content: Iterator[bytes]) -> None:
        super().read_file("data" if field_name == "model" else field_name, filename, content)

    def folder_result(self) -> ReceivedFolder:
        if not self.data:
            raise Invalid("invalid_body", f"The form has no model. {_BUNDLE_FORM}")
        with self.data[0].path.open("rb") as file:
            is_archive = len(self.data) == 1 and archives.is_archive(file.read(sniff.HEAD_BYTES))
        members = self.data
        if is_archive:
            members = archives.unpack_all(self.data[0].path, self.folder, self.limits)
        else:
            _check_members(members, self.limits)
        return ReceivedFolder(members, is_archive, self.data[0].sha256, MultiDict(self.fields))


def _form_events(boundary: str, body: Iterator[bytes]) -> Iterator[object]:
    """For each part: its headers, its pieces, and None."""
    try:
        parser = multipart.PushMultipartParser(boundary)
        for chunk in body:
            if not parser.closed:
                yield from parser.parse(chunk)
    except multipart.MultipartError as error:
        raise Invalid("invalid_body", f"The multipart body is malformed: {error.args[0]}. {_FORM}") from error
    try:
        parser.close()
    except multipart.MultipartError as error:
        raise bodies.cut_off(" before the form's last boundary") from error


def _content(events: Iterator[object]) -> Iterator[bytes]:
    for event in events:
        if not isinstance(event, bytes):
            return
        yield event


@contextmanager
def upload_folder() -> Iterator[Path]:
    """Takes one of the places for transfers, and gives a scratch folder that lasts until the block ends."""
    with capacity.transfer(), ExitStack() as stack:
        with disk_errors():  # Around the folder's making only, and not around the caller's block.
            folder = stack.enter_context(current_registry().storage.scratch.folder())
        yield folder
