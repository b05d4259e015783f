"""Which file an external-data location means. A location never leads outside the upload or the model's folder."""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from onnxray.modelfile.skeleton import Skeleton, read_skeleton
from onnxray.text.cleaning import clean_text


def normalise_location(location: str | bytes) -> str | None:
    """The location as a plain relative path, or None if it is empty or leads out of the model's folder."""
    text = clean_text(
        location.replace(b"\\", b"/") if isinstance(location, bytes) else location.replace("\\", "/")
    )
    if re.match(r"/|[A-Za-z]:", text):
        return None
    path = posixpath.normpath(text)
    return None if path.partition("/")[0] in (".", "..") else path


def match_locations(locations: Collection[str], uploaded: Iterable[str]) -> dict[str, str]:
    """Return the uploaded name for each location that has one.

    Accents match however they are encoded. A bare name matches when only one location ends in it.
    """
    exact = {path: name for name in uploaded if (path := normalise_location(name))}
    composed = {_composed(path): name for path, name in exact.items()}
    endings = Counter(location.rpartition("/")[2] for location in locations)
    matched = {}
    for location in locations:
        ending = location.rpartition("/")[2]
        for path in (location, ending) if endings[ending] == 1 else (location,):
            if name := exact.get(path) or composed.get(_composed(path)):
                matched[location] = name
                break
    return matched


def compiled_files(skeleton: Skeleton, uploaded: Iterable[str]) -> dict[str, str | None]:
    """Returns the uploaded name, or None, for each file in which an EPContext node keeps its compiled graph."""
    if not skeleton.compiled_locations:
        return {}
    names = match_locations(set(filter(None, map(normalise_location, skeleton.locations))), uploaded)
    return {
        clean_text(location): names.get(normalise_location(location) or "")
        for location in sorted(skeleton.compiled_locations)
    }


def files_beside(model: Path, locations: Collection[str | bytes]) -> dict[str, Path]:
    """Those of the locations that are files inside the model's folder."""
    if not locations:
        return {}
    folder = model.absolute().parent.resolve()
    allowed = [folder, *_hugging_face_blobs(folder)]
    found = {}
    for location in sorted(filter(None, map(normalise_location, locations))):
        target = Path(os.path.realpath(_as_spelt_on_disk(folder, location)))
        if os.path.isfile(target) and any(target.is_relative_to(root) for root in allowed):
            found[location] = target
    return found


def local_data_files(model: Path | str) -> dict[str, Path]:
    """Location to file, for the data files of a model on disk. Reads the model, but not its weights."""
    return files_beside(Path(model), read_skeleton(Path(model)).locations)


def _composed(name: str) -> str:
    """macOS writes "é" as an "e" and a combining accent, where others write one character."""
    return unicodedata.normalize("NFC", name)


def _as_spelt_on_disk(folder: Path, location: str) -> Path:
    """Return the location's path, with each name in whichever encoding of its accents exists."""
    if location.isascii():
        return folder / location
    path = folder
    for name in location.split("/"):
        spellings = (name, _composed(name), unicodedata.normalize("NFD", name))
        path /= next((each for each in spellings if os.path.lexists(path / each)), name)
    return path


def _hugging_face_blobs(folder: Path) -> list[Path]:
    """In a Hugging Face cache, each file of a snapshot is a link into the repository's `blobs` folder."""
    return [
        parent.parent / "blobs"
        for parent in folder.parents
        if parent.name == "snapshots" and re.match(r"(models|datasets|spaces)--", parent.parent.name)
    ]
