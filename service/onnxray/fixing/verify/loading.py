"""Load the models of one side of a comparison, each only once where there is room to keep it."""

import tempfile
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from onnx import helper

from onnxray.fixing.draft.graphs import RANDOM_OPERATORS
from onnxray.fixing.verify.sameness import Program, read_program
from onnxray.fixing.verify.slices import SlicedModel
from onnxray.modelfile.editing import all_nodes
from onnxray.running import Model
from onnxray.running.float16 import computes_in_float16, round_float16
from onnxray.running.inputs.trials import Runnable
from onnxray.running.runtimes.base import LoadOptions, RuntimeFailure
from onnxray.running.session.client import RemoteSession
from onnxray.running.session.staging import StagedModel

# Above this, models run one at a time and unoptimised, so that the runtime maps weights and copies none.
# Those with a data file also run in slices.
_LARGE_MODEL_BYTES = 1 << 30
_LARGEST_KEPT_BYTES = 256 << 20  # Of weights.
_ROOM_TO_KEEP = 16  # The limit on memory over a model's needs, since probes are larger than the usual inputs.


class Loader:
    """Loads models like `original`. With `reads_programs`, it also notes what the runtime optimised each to."""

    def __init__(self, original: StagedModel, is_random: bool, reads_programs: bool) -> None:
        weight_bytes, limit = original.report.summary.weight_bytes, original.process.limits.memory_bytes
        self.is_large = weight_bytes > _LARGE_MODEL_BYTES
        self._is_random = is_random  # Such a model must start from its seeds each time.
        has_room = weight_bytes < _LARGEST_KEPT_BYTES and _ROOM_TO_KEEP * original.needed_bytes < limit
        self.keeps = has_room and not (is_random or self.is_large)
        self.reads_programs = reads_programs and self.keeps
        self.program: Program | None = None  # Of the model that is kept.
        self._kept: tuple[Model, RemoteSession] | None = None

    def open(
        self, model: StagedModel, rounded: bool = True, optimise: bool = True
    ) -> AbstractContextManager[Runnable]:
        """`rounded` makes a model in float16 compute as real hardware does. It ends the session before it."""
        rounded = rounded and computes_in_float16(model.report)
        if self.is_sliced(model):
            return nullcontext(SlicedModel(model, rounded))
        if self.keeps and optimise and not rounded:
            return self.as_deployed(model)
        return self.load(model, optimise, rounded)

    def as_deployed(self, model: StagedModel) -> AbstractContextManager[RemoteSession]:
        if not self.keeps:
            return model.load(LoadOptions(optimise=not self.is_large))
        if not (self._kept and self._kept[0] is model.model and self._kept[1].is_open):
            self.close()
            self._kept = model.model, self._load_with_program(model) or model.load(LoadOptions())
        return nullcontext(self._kept[1])

    def load(self, model: StagedModel, optimise: bool, rounded: bool = False) -> RemoteSession:
        self.close()
        options = LoadOptions(optimise=optimise and not (self.is_large or rounded))
        if not (self._is_random or rounded):
            return model.load(options)
        proto = model.editable()
        if rounded:
            round_float16(proto, model.report)
        for node in all_nodes(proto):
            if node.op_type in RANDOM_OPERATORS and not any(each.name == "seed" for each in node.attribute):
                is_dropout = node.op_type == "Dropout"
                if not is_dropout or len(node.input) > 2:
                    node.attribute.append(helper.make_attribute("seed", 1 if is_dropout else 1.0))
        return model.load_edited(proto, options)

    def is_sliced(self, model: StagedModel) -> bool:
        """Weights within the model's own file would be copied for each slice, and a random node would restart."""
        return self.is_large and bool(model.model.data) and not self._is_random

    def close(self) -> None:
        if self._kept:
            self._kept[1].close()
        self._kept = self.program = None

    def _load_with_program(self, model: StagedModel) -> RemoteSession | None:
        """The runtime cannot write every model that it can load."""
        if not self.reads_programs or len(model.report.graphs) > 1:
            return None
        with tempfile.TemporaryDirectory(dir=model.folder.parent) as folder, suppress(RuntimeFailure):
            path = Path(folder, "optimised.onnx")
            session = model.load(LoadOptions(optimised_path=str(path)))
            self.program = read_program(path)
            return session
        return None
