"""Read a model so that each large tensor is a span of raw bytes in some file."""

from onnx import ModelProto, TensorProto, numpy_helper

from onnxray.analysis.reading.locator import Locator
from onnxray.analysis.reading.payloads import Payload
from onnxray.fixing.editing.sparse import make_dense
from onnxray.fixing.editing.weights import LARGEST_HELD_BYTES, Weights
from onnxray.fixing.errors import CannotFixError
from onnxray.modelfile import wire
from onnxray.modelfile.editing import all_nodes, all_tensors, refer_to
from onnxray.modelfile.skeleton import read_skeleton
from onnxray.report.fixes import Obstacle
from onnxray.running import Model

_TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def read_model(model: Model, weights: Weights) -> tuple[ModelProto, list[str]]:
    """Returns the model, and the names of the tensors that moved from a wasteful typed field to raw bytes."""
    skeleton = read_skeleton(model.path)
    proto = ModelProto.FromString(skeleton.encoded)
    _refuse_what_would_be_lost(proto)
    locator = Locator(model.path, skeleton, model.data)
    packed = []
    for tensor in all_tensors(proto):
        payload = locator.locate(tensor)
        if payload.missing or payload.dtype is None:
            raise CannotFixError(Obstacle(f'The data of the tensor "{tensor.name}" cannot be read.'))
        raw_bytes = payload.dtype.bytes_for(payload.elements)
        if payload.path and payload.encoding != "typed" and raw_bytes > LARGEST_HELD_BYTES:
            location = weights.location(payload.path)
            refer_to(tensor, location=location, offset=payload.pieces[0].start, length=raw_bytes)
            continue
        if tensor.data_location == TensorProto.EXTERNAL:
            _read_into_proto(payload, weights)
        # Small integers take less room in a typed field, and stay there.
        if payload.encoding == "typed" and 0 < raw_bytes <= payload.disk_bytes:
            _pack(tensor, weights)
            if raw_bytes < payload.disk_bytes:
                packed.append(tensor.name)

    def read_whole(tensor: TensorProto) -> None:
        if tensor.data_location == TensorProto.EXTERNAL:
            _read_into_proto(locator.locate(tensor), weights)

    make_dense(proto, weights, read_whole)
    return proto, packed


def _refuse_what_would_be_lost(proto: ModelProto) -> None:
    if proto.training_info:
        reason = "The model holds training information, which a fix would lose."
        raise CannotFixError(Obstacle(reason, "Export it for inference."))
    attributes = (attribute for node in all_nodes(proto) for attribute in node.attribute)
    if any(each.HasField("sparse_tensor") or each.sparse_tensors for each in attributes):
        reason = "A node of the model holds a sparse tensor, which a fix cannot keep."
        raise CannotFixError(Obstacle(reason, "Store it as a sparse initializer instead."))


def _read_into_proto(payload: Payload, weights: Weights) -> None:
    tensor = payload.proto
    del tensor.external_data[:]
    tensor.ClearField("data_location")
    assert payload.path is not None
    for piece in payload.pieces:
        content = b"".join(
            weights.chunks(weights.location(payload.path), piece.start, piece.end - piece.start)
        )
        tensor.MergeFromString(content if piece.framed else wire.delimited(piece.field, content))


def _pack(tensor: TensorProto, weights: Weights) -> None:
    content = numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    for name in _TYPED_FIELDS:
        tensor.ClearField(name)
    if len(content) <= LARGEST_HELD_BYTES:
        tensor.raw_data = content
    else:
        path, offset = weights.append(content)
        refer_to(tensor, location=weights.location(path), offset=offset, length=len(content))
