"""Hand out a result: whole or not at all, and never over the original."""

import os
from pathlib import Path

from onnxray.fixing.draft.files import data_file_name
from onnxray.fixing.errors import OptionsError
from onnxray.modelfile.skeleton import read_skeleton
from onnxray.report import ModelError
from onnxray.running import Model
from onnxray.text.cleaning import clean_text


def check_destination(path: Path, original: Model) -> None:
    """Raises OptionsError if the result or its data file would replace a file that another model may need."""
    own_files = [original.path, *original.data.values()]
    for written in (path, path.with_name(data_file_name(path.name))):
        try:
            if not written.exists():
                continue
        except OSError as error:
            raise OptionsError(f"{written} cannot be written: {error.strerror}.") from None
        if not written.is_file():
            raise OptionsError(f"{written} is not an ordinary file. Choose another name for the result.")
        if any(written.samefile(own) for own in own_files):
            raise OptionsError(
                f"{written} is a file of the original, which is never changed. Choose another name."
            )
    if original.data:
        _check_data_file(path)


def _check_data_file(path: Path) -> None:
    """A model that was renamed still reads the data file of its old name, so only `path`'s own is replaced."""
    data = path.with_name(data_file_name(path.name))
    if data.exists() and data.name not in _data_locations(path):
        raise OptionsError(
            f"{data} exists and is not the data file of {path.name}, so another model may need it. "
            "Choose another name, or remove it."
        )


def _data_locations(path: Path) -> set[str]:
    """Returns the data files that a model names, and none if there is no model at the path."""
    try:
        return set(map(clean_text, read_skeleton(path).locations))
    except (OSError, ModelError):
        return set()


def deliver(result: Model, folder: Path) -> tuple[Path, dict[str, Path]]:
    """Moves the result into the folder, and returns where it and its data file are."""
    sources = [*result.data.values(), result.path]
    for source in sources:
        with source.open("rb") as file:
            os.fsync(file.fileno())
    if result.data:
        # A result that grew can have one where the original had none.
        _check_data_file(folder / result.path.name)
        # An earlier result must never be seen with this one's data.
        (folder / result.path.name).unlink(missing_ok=True)
    for source in sources:
        source.replace(folder / source.name)
    return folder / result.path.name, {name: folder / name for name in result.data}
