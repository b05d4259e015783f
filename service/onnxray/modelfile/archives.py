"""Unpack a zip, tar, gzip or tar.gz that holds a model.

Members are streamed into files that are named by number, so no name in an archive decides where a byte goes.
"""

import gzip
import hashlib
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from onnxray.modelfile import sniff
from onnxray.report import ModelError
from onnxray.text.cleaning import clean_text
from onnxray.text.units import format_bytes

CHUNK_BYTES = 1 << 20
DEFAULT_MODEL_NAME = "model.onnx"
MAX_NAME_LENGTH = 512

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_GZIP = b"\x1f\x8b"
_UTF8_FLAG = 0x800
_TORCH_MEMBER = re.compile(r"[^/]+/(data\.pkl|constants\.pkl|archive_format)")
_FINDER_LITTER = re.compile(r"(^|/)(__MACOSX/|\._|\.DS_Store$)")
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, ValueError, RecursionError)


class TooLargeError(ModelError):
    """The unpacked files exceed the limit on bytes, as opposed to the limit on their number."""


@dataclass(frozen=True)
class ArchiveLimits:
    max_bytes: int = 64 << 30  # Unpacked.
    max_files: int = 20_000

    def check(self, files: int, size: int) -> None:
        if files > self.max_files:
            raise ModelError(
                "limit_exceeded",
                f"There are more than {self.max_files:,} files. Save the weights in one data file.",
            )
        if size > self.max_bytes:
            raise TooLargeError(
                "limit_exceeded",
                f"The files are larger than the limit of {format_bytes(self.max_bytes)} when unpacked.",
            )


@dataclass(frozen=True)
class Member:
    name: str  # Relative to the model's folder.
    path: Path
    size: int
    sha256: str


@dataclass(frozen=True)
class ModelFiles:
    """A model and the files beside it."""

    model: Member
    data: list[Member]

    @property
    def files(self) -> list[Member]:
        return [self.model, *self.data]

    @property
    def data_paths(self) -> dict[str, Path]:
        return {member.name: member.path for member in self.data}


def is_archive(head: bytes) -> bool:
    """Whether a file's first bytes (512 or more, if it has that many) open a zip, a tar or a gzip."""
    return head.startswith((*_ZIP, _GZIP)) or _is_tar(head)


def unpack(archive: Path, folder: Path, limits: ArchiveLimits | None = None) -> ModelFiles:
    """Write the members into `folder`, which the caller removes. Raises ModelError for a bad archive."""
    return _model_files(unpack_all(archive, folder, limits))


def unpack_all(archive: Path, folder: Path, limits: ArchiveLimits | None = None) -> list[Member]:
    """Like `unpack`, but returns every file under its whole name, however many models there are."""
    limits = limits or ArchiveLimits()
    members: dict[str, Member] = {}
    size = 0
    try:
        for count, (raw_name, stream) in enumerate(member_streams(archive, limits), 1):
            limits.check(count, size)
            name = relative_name(raw_name)
            if not _FINDER_LITTER.search(name):
                chunks = _within(limits, size, stream)
                members[name] = write_member(name, chunks, folder / f"member-{count}")
                size += members[name].size
    except EOFError as error:
        raise _truncated() from error
    except _DAMAGE as error:
        raise _invalid(f"The archive is damaged ({clean_text(str(error))}). Pack it again.") from error
    return list(members.values())


def write_member(name: str, chunks: Iterable[bytes], path: Path) -> Member:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        return Member(name, path, file.tell(), digest.hexdigest())


def relative_name(name: str) -> str:
    """A file's name with forward slashes and no detours. Raises ModelError if it leads out of its folder."""
    name = clean_text(name).replace("\\", "/")
    normal = posixpath.normpath(name)
    if normal == "." or ".." in name.split("/") or re.match(r"/|[A-Za-z]:/", name):
        raise ModelError(
            "invalid_path",
            f"The file name {name[:MAX_NAME_LENGTH]!r} leads outside the upload. "
            "Name each file relative to the model's folder.",
        )
    if len(normal) > MAX_NAME_LENGTH:
        raise ModelError("invalid_path", f"A file name is longer than {MAX_NAME_LENGTH} characters.")
    return normal


def member_streams(archive: Path, limits: ArchiveLimits) -> Iterator[tuple[str, IO[bytes] | gzip.GzipFile]]:
    """Yields each file's name as stored, and a stream that is valid until the next is asked for.

    The caller checks the names, counts the bytes that it reads, and handles the errors of a damaged archive.
    """
    with archive.open("rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
        file.seek(0)
        if head.startswith(_ZIP):
            yield from _zip_members(file, limits)
        elif not head.startswith(_GZIP):
            yield from _tar_members(file, limits)
        else:
            with gzip.GzipFile(fileobj=file) as inner:
                holds_tar = _is_tar(inner.read(tarfile.BLOCKSIZE))
                inner.seek(0)
                if holds_tar:
                    yield from _tar_members(inner, limits)
                    inner.read(CHUNK_BYTES)  # Past the tar's padding, to gzip's checksum.
                else:
                    yield DEFAULT_MODEL_NAME, inner


def _zip_members(file: IO[bytes], limits: ArchiveLimits) -> Iterator[tuple[str, IO[bytes]]]:
    if not zipfile.is_zipfile(file):
        raise _truncated()  # The directory is the last thing in a zip.
    try:
        with zipfile.ZipFile(_BoundedReads(file, limits)) as archive:
            entries = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
            if _is_torch_checkpoint([entry.filename for entry in entries]):
                raise sniff.not_onnx(
                    "a PyTorch checkpoint", "Export it with torch.onnx.export and use that file."
                )
            limits.check(len(entries), sum(entry.file_size for entry in entries))
            for entry in entries:
                if stat.S_ISLNK(entry.external_attr >> 16):
                    raise _link(_zip_name(entry))
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise NotImplementedError  # zipfile would expand these without a bound.
                if entry.header_offset < 0:
                    raise zipfile.BadZipFile("a member starts before the file")
                with archive.open(entry) as stream:
                    yield _zip_name(entry), stream
    except RuntimeError as error:
        raise _invalid("The zip is encrypted or uses a rare compression. Pack it as a plain zip.") from error


def _is_torch_checkpoint(names: list[str]) -> bool:
    """A model's folder can hold a `data.pkl` too."""
    has_model = any(_is_model_name(name) and not _FINDER_LITTER.search(name) for name in names)
    return not has_model and any(_TORCH_MEMBER.fullmatch(name) for name in names)


def _is_model_name(name: str) -> bool:
    return name.lower().endswith(".onnx")


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Many tools write UTF-8 names without the flag that says so, and zipfile reads those as code page 437."""
    if entry.flag_bits & _UTF8_FLAG:
        return entry.filename
    try:
        return entry.filename.encode("cp437").decode("utf-8")
    except UnicodeError:
        return entry.filename


def _tar_members(file: IO[bytes] | gzip.GzipFile, limits: ArchiveLimits) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=_BoundedReads(file, limits), mode="r:", encoding="utf-8") as archive:
        for count, entry in enumerate(archive, 1):
            limits.check(count // 2, entry.size)  # Folders are not files, but cannot be endless either.
            if entry.isdir():
                continue
            stream = archive.extractfile(entry) if entry.isreg() else None
            if stream is None:
                raise _link(entry.name)
            yield entry.name, stream


class _BoundedReads:
    """zipfile reads its directory, and tarfile an extended header, in one piece of whatever size it claims."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile, limits: ArchiveLimits) -> None:
        self._file = file
        self._most = 2 * CHUNK_BYTES + limits.max_files * MAX_NAME_LENGTH

    def read(self, size: int = -1) -> bytes:
        if size > self._most:
            raise ModelError("limit_exceeded", "The archive's list of files is too long. Pack fewer files.")
        return self._file.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def _within(limits: ArchiveLimits, size: int, stream: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    try:
        while chunk := stream.read(CHUNK_BYTES):
            size += len(chunk)
            limits.check(0, size)
            yield chunk
    except tarfile.ReadError as error:
        raise _truncated() from error


def _model_files(members: list[Member]) -> ModelFiles:
    models = [member for member in members if _is_model_name(member.name)]
    if len(members) == 1 and not members[0].name.lower().endswith((".md", ".txt", ".json")):
        models = members
    if not models:
        raise sniff.not_onnx(
            "an archive with no .onnx file in it", "Pack the model, named *.onnx, with its data files."
        )
    if len(models) > 1:
        names = ", ".join(sorted(member.name for member in models)[:5])
        raise _invalid(
            f"The archive holds {len(models)} models ({names}). "
            "Pack one, with its data files, or upload them as a bundle."
        )
    model = models[0]
    with model.path.open("rb") as file:
        sniff.check_head(file.read(sniff.HEAD_BYTES))
    # A data location cannot leave the model's folder, so what lies outside it is not part of the model.
    folder = model.name[: model.name.rfind("/") + 1]
    inside = [member for member in members if member is not model and member.name.startswith(folder)]
    renamed = [replace(member, name=member.name.removeprefix(folder)) for member in [model, *inside]]
    return ModelFiles(renamed[0], renamed[1:])


def _invalid(message: str) -> ModelError:
    return ModelError("invalid_archive", message)


def _truncated() -> ModelError:
    return ModelError("truncated", "The archive ends too soon. Check that it was written and copied in full.")


def _link(name: str) -> ModelError:
    return ModelError(
        "invalid_path",
        f"{clean_text(name)[:MAX_NAME_LENGTH]!r} in the archive is a link or a device, not a file. "
        "Pack the files themselves, as `tar --dereference --hard-dereference` does.",
    )
