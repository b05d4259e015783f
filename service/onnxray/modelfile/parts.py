"""Sorts the files of a folder into the parts of a bundle, each with the data files that it refers to."""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxray.modelfile.archives import Member, ModelFiles
from onnxray.modelfile.input_names import InputNames, read_input_names
from onnxray.modelfile.locations import match_locations, normalise_location
from onnxray.modelfile.part_names import is_part, name_parts
from onnxray.modelfile.skeleton import read_skeleton
from onnxray.report import ModelError


@dataclass(frozen=True)
class PartFiles:
    path: str  # Of its model file, in the bundle's folder.
    content: ModelFiles  # Named relative to the model, as in an upload of that alone.
    input_names: InputNames

    @property
    def bytes_by_path(self) -> dict[str, int]:
        folder = posixpath.dirname(self.path)
        return {posixpath.join(folder, file.name): file.size for file in self.content.files}


def split_into_parts(bundle: str, members: Sequence[Member], max_nodes: int) -> dict[str, PartFiles]:
    """Returns the parts by name. Files that no model refers to are left out. Raises ModelError."""
    files = {member.name: member for member in members}
    return {name: _part(path, files, max_nodes) for name, path in name_parts(bundle, files).items()}


def without_outer_folder(members: Sequence[Member], earlier_paths: Collection[str] = ()) -> list[Member]:
    """Returns an archive's files relative to the bundle's folder, so that the way of packing changes no name.

    That is the folder that holds all the models. Where a folder above it gives them the paths that they had
    in the bundle's previous release, it is that one. Other files have no say, and those outside it are left out.
    """
    named = [member.name for member in members if is_part(posixpath.basename(member.name))]
    models = list(filter(is_part, named)) or named  # The packed folder itself may be a hidden one.
    common = posixpath.commonpath([posixpath.dirname(path) for path in models] or [""])
    steps = [f"{step}/" for step in common.split("/") if step]
    folders = ["".join(steps[:depth]) for depth in range(len(steps) + 1)]  # The outermost first.
    known = {each: sum(path.removeprefix(each) in earlier_paths for path in models) for each in folders}
    if earlier_paths and not any(known.values()):
        _refuse_model_beside(models, earlier_paths)
    folder = max(folders, key=known.__getitem__) if any(known.values()) else folders[-1]
    inside = [member for member in members if member.name.startswith(folder)]
    return [replace(member, name=member.name.removeprefix(folder)) for member in inside]


def _refuse_model_beside(models: Sequence[str], earlier_paths: Collection[str]) -> None:
    """Raises ModelError if one folder holds the previous release's parts, and another model lies outside it.

    Keeping that model would rename every part, and leaving it out would let it go unchecked.
    """
    candidates = {path.removesuffix(min(earlier_paths)) for path in models}
    folders = [
        folder
        for folder in candidates
        if folder.endswith("/") and all(folder + path in models for path in earlier_paths)
    ]
    if len(folders) == 1 and (beside := [path for path in models if not path.startswith(folders[0])]):
        raise ModelError(
            "invalid_path",
            f"{beside[0]!r} lies outside {folders[0]!r}, which holds the bundle's parts, and would rename them all. "
            "Move it into that folder, or leave it out. To rename the parts, push the folder or send a form.",
        )


def _part(path: str, files: Mapping[str, Member], max_nodes: int) -> PartFiles:
    try:
        skeleton = read_skeleton(files[path].path, max_nodes)
    except ModelError as error:
        raise ModelError(error.code, f"{path}: {error.message}") from error
    folder = path[: path.rfind("/") + 1]
    beside = [name.removeprefix(folder) for name in files if name.startswith(folder) and name != path]
    locations = {location for each in skeleton.locations if (location := normalise_location(each))}
    # A bare name may stand for a deeper location in an upload of one model. Here it may be another part's.
    used = {
        name
        for location, name in match_locations(locations, beside).items()
        if name.count("/") == location.count("/")
    }
    data = [replace(files[folder + name], name=name) for name in sorted(used)]
    model = replace(files[path], name=path.removeprefix(folder))
    return PartFiles(path, ModelFiles(model, data), read_input_names(skeleton.encoded))
