"""Find where each tensor's data lies: in its proto, in a cut of the model file, or in a data file."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from onnx import TensorProto

from onnxray.analysis.reading.attributes import element_count
from onnxray.analysis.reading.dtypes import typed_field
from onnxray.analysis.reading.payloads import RAW_DATA, Payload
from onnxray.modelfile import wire
from onnxray.modelfile.editing import external_entries
from onnxray.modelfile.locations import compiled_files, match_locations, normalise_location
from onnxray.modelfile.skeleton import OMITTED_LOCATION, PAYLOAD_KEY, Piece, Skeleton
from onnxray.modelfile.sniff import is_git_lfs_pointer
from onnxray.report.dtypes import DTYPES_BY_CODE
from onnxray.text.cleaning import clean_text


class Locator:
    def __init__(self, model: Path, skeleton: Skeleton, data: Mapping[str, Path]) -> None:
        self._model = model
        self._cuts: dict[str, list[Piece]] = {str(index): cut for index, cut in enumerate(skeleton.payloads)}
        self._data = data
        self._names = match_locations(set(filter(None, map(normalise_location, skeleton.locations))), data)
        # A file that the model does not name, such as a tokenizer's, is no part of it.
        self.file_sizes = {name: data[name].stat().st_size for name in self._names.values()}
        self._compiled = set(compiled_files(skeleton, data).values())
        self.external: list[Payload] = []
        self._spans: dict[str, list[tuple[int, int, Payload]]] = defaultdict(list)

    def locate(self, proto: TensorProto) -> Payload:
        shape = proto.dims[:]
        elements = 0 if shape and min(shape) < 0 else element_count(shape) or 0
        payload = Payload(proto, DTYPES_BY_CODE.get(proto.data_type), shape, elements, "raw")
        if proto.data_location == TensorProto.EXTERNAL:
            entries = external_entries(proto)
            cut = self._cuts.pop(entries.get(PAYLOAD_KEY, ""), None)
            if cut is None:
                self._in_data_file(payload, entries)
            else:
                del proto.external_data[-1]
                self._in_model_file(payload, cut)
        elif (raw := proto.raw_data) or (not elements and proto.HasField("raw_data")):
            payload.disk_bytes = len(raw)
        else:
            payload.encoding = "typed"
            payload.disk_bytes = _typed_bytes(payload)
        return payload

    def settle_shared_spans(self) -> dict[str, int]:
        """Count bytes that tensors share only once. Returns each data file's unreferenced bytes."""
        unreferenced = dict(self.file_sizes)
        for name, spans in self._spans.items():
            covered = 0
            for start, end, payload in sorted(spans, key=lambda span: span[0]):
                payload.disk_bytes = max(0, end - max(start, covered))
                unreferenced[name] -= payload.disk_bytes
                covered = max(covered, end)
        return {name: count for name, count in unreferenced.items() if name not in self._compiled}

    def _in_model_file(self, payload: Payload, cut: list[Piece]) -> None:
        payload.path = self._model
        raw = [
            piece for piece in cut if piece.field == RAW_DATA and piece.end > piece.start and not piece.framed
        ]
        if raw:
            payload.pieces = raw[-1:]  # As in protobuf, the last of a repeated single field wins.
        else:
            payload.encoding = "typed"
            wanted = (
                payload.dtype and TensorProto.DESCRIPTOR.fields_by_name[typed_field(payload.dtype)].number
            )
            payload.pieces = [piece for piece in cut if wanted in (None, piece.field)]
        payload.disk_bytes = sum(piece.end - piece.start for piece in payload.pieces)

    def _in_data_file(self, payload: Payload, entries: dict[str, str]) -> None:
        self.external.append(payload)
        written = entries.get("location", "")
        location = normalise_location(written)
        payload.encoding, payload.location = "external", location or clean_text(written)
        name = self._names.get(location or "")
        if location is None:
            payload.missing = "leads outside the model's folder" if written else "is not named"
        elif name is None:
            omitted = location == OMITTED_LOCATION
            payload.missing = (
                "stands for weights that were left out" if omitted else "did not come with the model"
            )
        else:
            self._claim_span(payload, name, entries)

    def _claim_span(self, payload: Payload, name: str, entries: dict[str, str]) -> None:
        size = self.file_sizes[name]
        try:
            start, length = int(entries.get("offset") or 0), int(entries.get("length") or 0)
        except ValueError:
            start = length = -1
        if start < 0 or length < 0:
            payload.missing = "is given with an offset or length that is no size"
            return
        if not length:
            length = payload.dtype.bytes_for(payload.elements) if payload.dtype else max(0, size - start)
        self._spans[name].append((min(start, size), min(start + length, size), payload))
        if length and start + length > size:
            with self._data[name].open("rb") as file:
                is_pointer = is_git_lfs_pointer(file.read(64))
            payload.missing = (
                'is a Git LFS pointer (run "git lfs pull")'
                if is_pointer
                else f"is cut short at {size:,} bytes"
            )
        else:
            payload.path, payload.pieces = self._data[name], [Piece(RAW_DATA, start, start + length)]


def _typed_bytes(payload: Payload) -> int:
    """The packed size of a small tensor's typed field, without its tag."""
    if payload.dtype is None:
        return 0
    name = typed_field(payload.dtype)
    values = getattr(payload.proto, name)
    if name == "string_data":
        return sum(1 + len(wire.encode_varint(len(text))) + len(text) for text in values)
    if name in ("float_data", "double_data"):
        return len(values) * (4 if name == "float_data" else 8)
    return sum(10 if number < 0 else (number.bit_length() + 6) // 7 or 1 for number in values)
