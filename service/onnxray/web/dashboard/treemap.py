"""Where the bytes are, as nested tiles whose areas are in proportion to them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import squarify

from onnxray.report.graph import StoredTensor
from onnxray.report.size import ModuleSize

# The sizes in pixels that layouts assume. The page scales them, so places are in percent of the parent.
WIDTHS = {"wide-only": 1200.0, "narrow-only": 340.0}
_HEIGHT = 480.0
_TITLE_HEIGHT = 24
_SMALLEST_OPEN_SIDE = 90
_SMALLEST_AREA = 240
_DEEPEST = 3


@dataclass
class Tile:
    kind: Literal["module", "tensor", "rest", "other"]
    name: str
    bytes: int
    path: str = ""  # A module's own; otherwise the module that it is in.
    source: ModuleSize | None = None
    tensor_id: int | None = None
    left_out: tuple[int, int] = (0, 0)  # For the rest: how many children and tensors have tiles beside it.
    left: float = 0
    top: float = 0
    width: float = 100
    height: float = 100
    children: list["Tile"] = field(default_factory=list)


def treemap(
    module: ModuleSize, path: str, tensors: Sequence[StoredTensor], others: Mapping[str, int], width: float
) -> list[Tile]:
    """`tensors` are the largest inside the module, in order; `others` are bytes that are no weights, by category."""
    by_module = defaultdict(list)
    for tensor in tensors:
        by_module[tensor.module].append(tensor)
    least = _least_bytes(module.bytes + sum(others.values()), width * _HEIGHT)
    tiles = _parts(module, path, by_module, least) + _other_tiles(others, least)
    return _lay_out(tiles, width, _HEIGHT, by_module, 1)


def _least_bytes(whole: int, area: float) -> float:
    """Returns the size below which a tile would be too small to see."""
    return whole * _SMALLEST_AREA / area


def _parts(
    module: ModuleSize, path: str, tensors: Mapping[str, list[StoredTensor]], least: float
) -> list[Tile]:
    """The largest children and the largest tensors get tiles of their own, and one tile holds the rest."""
    children = [child for child in module.children if child.bytes >= least]
    own = tensors.get(path, [])
    count = max((place + 1 for place, each in enumerate(own) if each.disk_bytes >= least), default=0)
    tiles = [_module_tile(child, path) for child in children]
    tiles += [Tile("tensor", each.name, each.disk_bytes, path, tensor_id=each.id) for each in own[:count]]
    rest = module.bytes - sum(tile.bytes for tile in tiles)
    name = "smaller tensors" if tiles else "small tensors"
    return [*tiles, Tile("rest", name, rest, path, left_out=(len(children), count))]


def _other_tiles(others: Mapping[str, int], least: float) -> list[Tile]:
    tiles = [Tile("other", name, count) for name, count in others.items() if count >= least]
    return [*tiles, Tile("other", "other content", sum(count for count in others.values() if count < least))]


def _module_tile(module: ModuleSize, parent: str) -> Tile:
    """A module that holds nothing but one other shares its tile."""
    name = module.name
    while len(module.children) == 1 and module.children[0].bytes == module.bytes:
        module = module.children[0]
        name += f"/{module.name}"
    return Tile("module", name, module.bytes, f"{parent}/{name}" if parent else name, module)


def _lay_out(
    tiles: list[Tile], width: float, height: float, tensors: Mapping[str, list[StoredTensor]], depth: int
) -> list[Tile]:
    tiles = sorted((tile for tile in tiles if tile.bytes > 0), key=lambda tile: -tile.bytes)
    if not tiles:
        return []
    areas = squarify.normalize_sizes([tile.bytes for tile in tiles], width, height)
    for tile, box in zip(tiles, squarify.squarify(areas, 0, 0, width, height), strict=True):
        tile.left, tile.width = 100 * box["x"] / width, 100 * box["dx"] / width
        tile.top, tile.height = 100 * box["y"] / height, 100 * box["dy"] / height
        if tile.source and depth < _DEEPEST and min(box["dx"], box["dy"]) >= _SMALLEST_OPEN_SIDE:
            inner_height = box["dy"] - _TITLE_HEIGHT
            parts = _parts(
                tile.source, tile.path, tensors, _least_bytes(tile.bytes, box["dx"] * inner_height)
            )
            inner = _lay_out(parts, box["dx"], inner_height, tensors, depth + 1)
            tile.children = inner if len(inner) > 1 else []
    return tiles
