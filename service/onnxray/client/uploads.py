"""Uploads of models and samples, which are read from disk as they are sent."""

from __future__ import annotations

import hashlib
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from onnxray.client.errors import BadUsage, RequestError, unreadable
from onnxray.client.progress import UploadBar, note
from onnxray.client.service import Client
from onnxray.client.transport import Body
from onnxray.text.cleaning import clean_text
from onnxray.text.units import format_bytes

_CHUNK_BYTES = 1 << 20
_DIGEST_BYTES = 64
_SAMPLE_SUFFIXES = (".npz", ".npy", ".pb")
_SAMPLE_SIGNATURES = (b"PK\x03\x04", b"\x93NUMPY")
_AS_BROWSERS_ESCAPE = str.maketrans({"\n": "%0A", "\r": "%0D", '"': "%22"})


class FileBody:
    """One file, which must keep its size until it has been sent."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = path.stat().st_size

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[bytes]:
        remaining = self._size
        try:
            with self._path.open("rb") as file:
                while chunk := file.read(min(_CHUNK_BYTES, remaining)):
                    remaining -= len(chunk)
                    yield chunk
                if remaining or file.read(1):
                    raise BadUsage(
                        f"{self._path} changed size during the upload. Push it once it is complete."
                    )
        except OSError as error:
            raise unreadable(self._path, error) from None


class UploadBody:
    """A multipart form of models and data files, by name. Its last field is the first model's SHA-256."""

    def __init__(self, models: Mapping[str, Path], data: Mapping[str, Path]) -> None:
        self._boundary = secrets.token_hex(16)
        self.content_type = f"multipart/form-data; boundary={self._boundary}"
        parts = [("model", name, path) for name, path in models.items()]
        parts += [("data", name, path) for name, path in data.items()]
        self._files = [(self._header(field, name), FileBody(path)) for field, name, path in parts]
        self.file_bytes = sum(len(file) for _, file in self._files)

    def __len__(self) -> int:
        framing = sum(len(header) + len(b"\r\n") for header, _ in self._files)
        return self.file_bytes + framing + len(self._ending("0" * _DIGEST_BYTES))

    def __iter__(self) -> Iterator[bytes]:
        digest = hashlib.sha256()
        bar = UploadBar(self.file_bytes)
        try:
            for place, (header, file) in enumerate(self._files):
                yield header
                for chunk in file:
                    if place == 0:
                        digest.update(chunk)
                    yield chunk
                    bar.advance(len(chunk))
                yield b"\r\n"
        finally:
            bar.clear()
        yield self._ending(digest.hexdigest())

    def _header(self, field: str, filename: str | None = None) -> bytes:
        disposition = f'form-data; name="{field}"'
        if filename is not None:
            disposition += f'; filename="{clean_text(filename).translate(_AS_BROWSERS_ESCAPE)}"'
        return f"--{self._boundary}\r\nContent-Disposition: {disposition}\r\n\r\n".encode()

    def _ending(self, digest: str) -> bytes:
        return self._header("sha256") + f"{digest}\r\n--{self._boundary}--\r\n".encode()


def store_samples(client: Client, model: str, path: Path) -> str:
    """Uploads a file or folder of samples, and returns the name of the set.

    The name is a digest of the content, so that no build replaces another's samples.
    """
    try:
        with tempfile.TemporaryDirectory(prefix="onnxray-") as scratch:
            file = FileBody(_pack(path, Path(scratch, "samples.zip")) if path.is_dir() else path)
            digest = hashlib.sha256()
            for chunk in file:
                digest.update(chunk)
            name = f"push-{digest.hexdigest()[:16]}"
            note(f"Uploading the samples {path} ({format_bytes(len(file))}) as {name}")
            # They are for the version to come, so they need not fit the newest one.
            body = Body(file, "application/octet-stream")
            client.request("PUT", f"/models/{model}/samples/{name}", [("check", "false")], body)
    except OSError as error:
        raise unreadable(path, error) from None
    except RequestError as error:
        if error.code and error.status in (413, 422):
            raise BadUsage(f"{path}: {error}") from None
        raise
    return name


def _pack(folder: Path, archive_path: Path) -> Path:
    """Writes a zip whose bytes depend only on the samples' names and content."""
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    names = sorted(name for name, file in files.items() if _may_hold_samples(name, file))
    if not names:
        raise BadUsage(f"{folder} holds no samples: no .npz file, and no test_data_set_N/input_0.pb.")
    with zipfile.ZipFile(archive_path, "w") as archive:
        for name in names:
            member = zipfile.ZipInfo(clean_text(name))
            member.create_system = 0
            member.file_size = files[name].stat().st_size
            with files[name].open("rb") as source, archive.open(member, "w") as packed:
                shutil.copyfileobj(source, packed)
    return archive_path


def _may_hold_samples(name: str, file: Path) -> bool:
    """Leaves out the model, notes and hidden files that often lie beside samples."""
    if any(part.startswith(".") for part in name.split("/")):
        return False
    with file.open("rb") as stream:
        return name.endswith(_SAMPLE_SUFFIXES) or stream.read(8).startswith(_SAMPLE_SIGNATURES)
