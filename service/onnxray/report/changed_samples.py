"""The samples whose decisions changed, with both models' answers. They are kept apart from the run, and bounded."""

import struct
from typing import Annotated

from msgspec import Meta

from onnxray.report.base import Record

MOST_SAMPLES = 6  # For each comparison.
MOST_BOXES = 30  # For each answer.
MOST_SYMBOLS = 300  # Of a line of text.
LONGEST_SIDE = 256  # Of a picture, in pixels.
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_OVERHEAD_BYTES = 1024

_Side = Annotated[int, Meta(ge=1, le=LONGEST_SIDE)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Symbols = Annotated[list[str], Meta(max_length=MOST_SYMBOLS)]


class Picture(Record):
    png: bytes
    width: _Side
    height: _Side

    def __post_init__(self) -> None:
        """A runner's picture is not trusted, and a browser allocates what the PNG's own header says."""
        header = PNG_SIGNATURE + struct.pack(">I4sII", 13, b"IHDR", self.width, self.height)
        if not self.png.startswith(header):
            raise ValueError(f"a picture is no PNG of {self.width} by {self.height} pixels")
        if len(self.png) > _PNG_OVERHEAD_BYTES + 4 * self.width * self.height:
            raise ValueError("a picture is larger than its pixels")


class ScoredLabel(Record):
    label: str  # A class, a token, or the name of a neighbouring sample.
    score: float | None  # A probability, or a neighbour's cosine. None if the model gives only the class.


class LabelledBox(Record):
    """Its sides are shares of the picture's width and height."""

    left: _Share
    top: _Share
    right: _Share
    bottom: _Share
    label: str
    score: float
    is_matched: bool  # The other model has this box too.


class Answer(Record, omit_defaults=True):
    """What one model decided. The task says which fields are set."""

    best: Annotated[list[ScoredLabel], Meta(max_length=2)] = []
    boxes: Annotated[list[LabelledBox], Meta(max_length=MOST_BOXES)] = []  # The unmatched first.
    box_count: int = 0  # Also counts those that are not listed.
    line: _Symbols = []
    picture: Picture | None = None  # A mask to lay over the sample's picture, or the neighbour's picture.


class ChangedSample(Record, omit_defaults=True):
    name: str  # The case, with the row if it has several.
    changed: int  # How many of its decisions.
    total: int
    before: Answer
    after: Answer
    picture: Picture | None = None  # Of its input, if that is an image.
    tokens: _Symbols = []  # Its input, if that is text: up to the position that the answers are for.
    label: str | None = None  # Its true class.


_Samples = Annotated[list[ChangedSample], Meta(max_length=MOST_SAMPLES)]


class ChangedSamples(Record, omit_defaults=True):
    """For each of a run's comparisons, the samples with the most changes, the worst first."""

    against: _Samples = []
    expected: _Samples = []
    reference: _Samples = []
    has_names: bool = False  # The model's metadata names its classes. Otherwise they are numbers.

    @property
    def comparisons(self) -> list[str]:
        """The names of those that have any."""
        return [name for name in ("against", "expected", "reference") if getattr(self, name)]
