"""Find the cases in a file or folder of samples. Files are recognised by their content."""

import io
import os
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import numpy as np

from onnxray.modelfile.archives import ArchiveLimits, TooLargeError, is_archive, member_streams
from onnxray.report import ModelError
from onnxray.samples import arrays
from onnxray.samples.arrays import read_proto
from onnxray.samples.recording import PORT_KEY, STEPS_KEY, Recording, read_recording
from onnxray.samples.records import (
    MAX_ARRAYS,
    MAX_CASES,
    MAX_SAMPLES_BYTES,
    Allowance,
    Array,
    ArraySummary,
    Case,
    CaseSummary,
    Item,
    SamplesError,
    SampleSummary,
    Side,
    natural_order,
    too_large,
    too_many,
)
from onnxray.text.cleaning import clean_text

_LIMITS = ArchiveLimits(MAX_SAMPLES_BYTES, MAX_ARRAYS)
_PROTO_FILE = re.compile(r"(input|output)_([0-9]{1,6})\.pb")
_HIDDEN = re.compile(r"(^|/)(__MACOSX/|\.[^./])")
_ZIP = b"PK\x03\x04"
_LONGEST_NAME = 512
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, ValueError, RecursionError)
_FORMS = "Samples are an .npz or .npy, or a folder or archive of such files or of test_data_set_N/input_0.pb."


@dataclass(frozen=True)
class _Entry:
    case: str
    summary: ArraySummary
    item: Item | Recording


def describe_samples(path: Path) -> SampleSummary:
    """Checks every array and returns what the samples hold, with one array in memory at a time."""
    arrays: dict[str, list[ArraySummary]] = {}
    for entry in _checked_entries(path):
        if not isinstance(entry.item, Recording):
            arrays.setdefault(entry.case, []).append(entry.summary)
    cases = [CaseSummary(name, arrays[name]) for name in sorted(arrays, key=natural_order)]
    return SampleSummary(len(cases), cases)


def read_samples(path: Path) -> list[Case]:
    """Returns every case with its arrays, in the order of their names."""
    cases: dict[str, Case] = {}
    for entry in _checked_entries(path):
        case = cases.setdefault(entry.case, Case(CaseSummary(entry.case, []), []))
        if isinstance(entry.item, Recording):
            case.recording = entry.item
        else:
            case.summary.arrays.append(entry.summary)
            case.items.append(entry.item)
    return [cases[name] for name in sorted(cases, key=natural_order) if cases[name].items]


def _checked_entries(path: Path) -> Iterator[_Entry]:
    cases = set()
    try:
        for entry in _entries(_files(path), Allowance()):
            if not isinstance(entry.item, Recording):
                cases.add(entry.case)
            if len(cases) > MAX_CASES:
                raise too_many(MAX_CASES, "cases")
            yield entry
    except SamplesError:
        raise
    except ModelError as error:
        raise _archive_error(error) from None
    except _DAMAGE as error:
        raise SamplesError(f"The samples are damaged ({clean_text(str(error))[:200]}).") from None
    except OSError as error:
        raise SamplesError(
            f"The samples could not be read: {error.strerror or 'they are damaged'}."
        ) from None
    if not cases:
        raise SamplesError(f"No samples were found. {_FORMS}")


def _archive_error(error: ModelError) -> SamplesError:
    if error.code == "not_onnx":
        return SamplesError(f"This is a PyTorch file, which is a pickle and is never read. {_FORMS}")
    if error.code == "limit_exceeded":
        return too_large() if isinstance(error, TooLargeError) else too_many(MAX_ARRAYS, "files")
    return SamplesError(error.message)


def _files(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if not path.is_dir():
        with path.open("rb") as stream:
            if stream.read(len(arrays.MAGIC)) == arrays.MAGIC:
                stream.seek(0)
                yield "", stream  # The file's name is no key: storage does not keep it.
                return
        yield from _archive_files(path)
        return
    count = 0
    for folder, _, names in os.walk(path):
        for name in sorted(names):
            count += 1
            _LIMITS.check(count, 0)
            file = Path(folder, name)
            if file.is_file():
                with file.open("rb") as stream:
                    yield file.relative_to(path).as_posix(), stream


def _archive_files(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with path.open("rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
    if not is_archive(head):
        raise SamplesError(f"This file holds no samples. {_FORMS}")
    if path.stat().st_size > MAX_SAMPLES_BYTES:
        raise too_large()
    unpacked = 0
    for name, stream in member_streams(path, _LIMITS):
        yield name.replace("\\", "/").removeprefix("./"), cast(IO[bytes], stream)
        # Stepping over a member of a .tar.gz unpacks it too.
        unpacked += stream.seek(0, io.SEEK_END) if isinstance(stream, tarfile.ExFileObject) else 0
        _LIMITS.check(0, unpacked)


def _entries(files: Iterator[tuple[str, IO[bytes]]], allowance: Allowance) -> Iterator[_Entry]:
    """Files that are no samples, such as a README or the model itself, are passed over."""
    unpacked = 0
    for raw_name, stream in files:
        name = clean_text(raw_name)[:_LONGEST_NAME]
        head = stream.read(len(arrays.MAGIC))
        stream.seek(0)
        folder, _, base_name = name.rpartition("/")
        if head == arrays.MAGIC:
            yield _npy_entry("", name, stream, allowance)
        elif _HIDDEN.search(name):
            continue
        elif numbered := _PROTO_FILE.fullmatch(base_name):
            content = stream.read(MAX_SAMPLES_BYTES - unpacked + 1)
            unpacked += len(content)
            _LIMITS.check(0, unpacked)
            inner_name, item = read_proto(content, name, allowance)
            summary = _summarise(inner_name[:_LONGEST_NAME], item)
            summary.side, summary.position = cast(Side, numbered[1]), int(numbered[2])
            yield _Entry(folder, summary, item)
        elif head.startswith(_ZIP):
            with tempfile.NamedTemporaryFile(prefix="onnxray-") as copy:
                while chunk := stream.read(1 << 20):
                    unpacked += copy.write(chunk)
                    _LIMITS.check(0, unpacked)
                copy.flush()
                for key, array_stream in _archive_files(Path(copy.name)):
                    yield _npy_entry(name, clean_text(key)[:_LONGEST_NAME], array_stream, allowance)
        elif name.endswith((".npz", ".npy")):
            raise SamplesError(f"{name} is not a NumPy file. Save the samples with np.savez.")


def _npy_entry(case: str, file_name: str, stream: IO[bytes], allowance: Allowance) -> _Entry:
    key = file_name.removesuffix(".npy")
    label = f'"{key}"' if key else "The array"
    array = arrays.read_npy(stream, f"{label} in {case}" if case else label, allowance)
    summary = _summarise(key, array)
    if recorded := PORT_KEY.fullmatch(key):
        summary.side, summary.position = cast(Side, recorded[1]), int(recorded[2])
        summary.name, summary.recorded = recorded[3], True
    return _Entry(case, summary, read_recording(array) if key == STEPS_KEY else array)


def _summarise(name: str, item: Item) -> ArraySummary:
    if isinstance(item, list):
        return ArraySummary(name, _type_name(item), None)
    return ArraySummary(name, _type_name(item), list(item.shape), fits=_types_that_hold(item))


def _type_name(item: Item) -> str:
    if isinstance(item, list):
        return f"seq({_type_name(item[0]) if item else '?'})"
    return "string" if item.dtype.hasobject else item.dtype.name


def _types_that_hold(array: Array) -> list[str]:
    if array.dtype.name in ("float16", "float32", "float64"):
        finite = np.isfinite(array)
        largest = max(array.max(initial=0, where=finite), -array.min(initial=0, where=finite))
        return [name for name in ("float16", "float32") if float(largest) <= float(np.finfo(name).max)]
    if array.dtype.kind not in "biu":
        return []
    low, high = int(array.min(initial=0)), int(array.max(initial=0))
    names = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
    fitting = [name for name in names if np.iinfo(name).min <= low and high <= np.iinfo(name).max]
    return ["bool", *fitting] if low >= 0 and high <= 1 else fitting
