"""Turn what a caller has, be it a path, an address or an object in memory, into files and typed options."""

import errno
import io
import itertools
import os
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from google.protobuf.message import EncodeError
from onnx import ModelProto

from onnxray.analysis import analyze, model_files
from onnxray.library.errors import ArgumentError, MachineFailedError, UnreadableFileError, argument_errors
from onnxray.library.remote import download, is_address, without_secrets
from onnxray.report import ModelError, Report
from onnxray.report.input_sizes import InputSizes, format_settings, parse_dims, parse_shapes
from onnxray.report.runs import TASK_CHOICES, TaskChoice
from onnxray.running.options import RunLimits
from onnxray.samples import Samples
from onnxray.text.cleaning import clean_text
from onnxray.text.quantities import parse_amount
from onnxray.text.schema import one_of

FilePath = str | os.PathLike[str]
ModelSource = FilePath | bytes | ModelProto | BinaryIO
# A path, an array, a dict of arrays, a list of such dicts, or `Samples`.
SamplesSource = Any
Dims = Mapping[str, int] | None
Shapes = Mapping[str, Sequence[int]] | None
Values = Mapping[str, Any] | None

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class ModelFile:
    """A model or an archive on this machine, with its data files beside it."""

    path: Path
    given_as: str  # The path or address as the caller wrote it, or the name of a model in memory.

    @property
    def name(self) -> str:
        return clean_text(self.path.name)

    def name_beside(self, other: "ModelFile | None") -> str:
        """Returns its file's name, or its whole path if the other file has the same name."""
        return clean_text(self.given_as) if other and other.name == self.name else self.name

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Names the model in the errors of reading it."""
        try:
            yield
        except ModelError as error:
            raise ModelError(error.code, f"{self.given_as}: {error.message}") from None
        except OSError as error:
            if error.errno in _DISK_FULL:
                raise MachineFailedError(
                    f"{self.given_as} could not be unpacked: {error.strerror}."
                ) from None
            raise UnreadableFileError(f"{self.given_as} could not be read: {error}") from None

    def analyze(self, sizes: InputSizes) -> Report:
        with self.reading():
            return analyze(self.path, sizes.dims, shapes=sizes.shapes, values=sizes.values)

    @contextmanager
    def opened(self) -> Iterator[tuple[Path, Mapping[str, Path]]]:
        """Gives the model file and its data files by name. An archive is unpacked until the block ends."""
        with tempfile.TemporaryDirectory(prefix="onnxray-") as folder:
            with self.reading():
                files = model_files(self.path, Path(folder))
            yield files


class Workspace:
    """Holds the temporary files of one call, until its `with` block ends."""

    def __init__(self) -> None:
        self._root: tempfile.TemporaryDirectory[str] | None = None
        self._numbers = itertools.count()

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, *_: object) -> None:
        if self._root:
            self._root.cleanup()

    def new_folder(self) -> Path:
        self._root = self._root or tempfile.TemporaryDirectory(prefix="onnxray-")
        folder = Path(self._root.name, str(next(self._numbers)))
        folder.mkdir()
        return folder

    def model(self, source: ModelSource, name_in_memory: str = "model") -> ModelFile:
        if isinstance(source, str) and is_address(source):
            return ModelFile(download(source, self.new_folder()), without_secrets(source))
        if isinstance(source, str | os.PathLike):
            path = _existing(source)
            if path.is_dir():
                raise ArgumentError(f"{path} is a folder. Name the model's file in it.")
            return ModelFile(path, str(path))
        path = self.new_folder() / name_in_memory
        path.write_bytes(_serialized(source))
        return ModelFile(path, name_in_memory)

    def samples(self, source: SamplesSource) -> Path | None:
        if source is None:
            return None
        if isinstance(source, str | os.PathLike):
            return _existing(source)
        path = self.new_folder() / "samples"
        if isinstance(source, list | tuple):
            path.mkdir()
            for index, case in enumerate(source):
                _save_case(case, path / f"{index}.npz")
        else:
            _save_case(source, path)
        return path


def input_sizes(dims: Dims, shapes: Shapes, values: Values = None) -> InputSizes:
    """Checks the sizes as the command's options are checked. Raises ArgumentError."""
    for name, given in (("dims", dims), ("shapes", shapes), ("values", values)):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{name} is a dict by name, not {type(given).__name__}.")
    with argument_errors(ValueError):
        return InputSizes(
            parse_dims(format_settings(_plain(dims))),
            parse_shapes(format_settings(_plain(shapes))),
            _plain(values),
        )


def run_limits(timeout: float, memory: int | str) -> RunLimits:
    """`memory` is a number of bytes, or text such as "2GiB". Raises ArgumentError."""
    if not timeout > 0:
        raise ArgumentError("The timeout is a number of seconds above 0.", "--timeout")
    with argument_errors(ValueError, option="--memory"):
        return RunLimits(timeout, parse_amount(str(memory), "bytes"))


def task_choice(task: str | None) -> TaskChoice | None:
    """Raises ArgumentError for an unknown task."""
    with argument_errors(ValueError):
        return cast(TaskChoice, one_of(TASK_CHOICES, "task", task)) if task else None


def one_or_many(paths: FilePath | Sequence[FilePath] | None) -> Sequence[FilePath]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths or []


def _plain(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the settings with Python's own numbers and lists in place of numpy's and of tuples."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(plain, value))
        return value.tolist() if hasattr(value, "tolist") else value

    return {name: plain(value) for name, value in (settings or {}).items()}


def _existing(source: FilePath) -> Path:
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):  # Unlike Path.exists, it does not raise for a name that is too long.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return path


def _serialized(source: object) -> bytes:
    source = getattr(source, "model_proto", source)  # What torch.onnx.export returns.
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, io.BytesIO):
        return source.getvalue()  # After an export into it, its position is at the end.
    if isinstance(source, io.BufferedIOBase):
        return source.read()
    if not isinstance(source, ModelProto):
        raise TypeError(f"A model is a path, an address, bytes or a ModelProto, not {type(source).__name__}.")
    try:
        return source.SerializeToString()
    except EncodeError:
        raise ArgumentError(
            "The model is above 2 GB. Save it with external data, and give its path."
        ) from None


def _save_case(case: Any, path: Path) -> None:
    if isinstance(case, Samples):
        case.save(path)
    elif isinstance(case, Mapping):
        with zipfile.ZipFile(path, "w") as archive:  # np.savez would take an input called "file" for its own.
            for name, item in case.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _as_array(name, item))
    elif hasattr(case, "__array__"):
        with path.open("wb") as file:
            np.savez(file, _as_array("samples", case))
    else:
        raise TypeError(f"A sample is an array or a dict of arrays by name, not {type(case).__name__}.")


def _as_array(name: object, item: Any) -> Any:
    with argument_errors(ValueError):
        array = np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)  # PyTorch's tensors.
    if not array.dtype.hasobject:
        return array
    if not all(isinstance(each, str) for each in array.flat):
        raise ArgumentError(f'"{name}" is not an array of numbers or of text.', "--samples")
    return array.astype(str)
