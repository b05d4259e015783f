"""How a call's result shows itself: in a line, as the command prints it, or as Markdown in a notebook."""

from typing import Any, Self

import msgspec

from onnxray.text.blocks import Block, one_line, to_markdown
from onnxray.text.plain import to_text

_LONGEST_REPR = 200


class Shown:
    """Joins a record in a subclass of it, which has the record's fields and is encoded as the record is.

    What only the display needs, such as a file's name, is a plain attribute with a default.
    """

    __slots__ = ()

    @classmethod
    def of(cls, record: msgspec.Struct, **attributes: Any) -> Self:
        shown = cls(**msgspec.structs.asdict(record))
        for name, value in attributes.items():
            setattr(shown, name, value)
        return shown

    def outline(self) -> list[Block]:
        """Returns what the command prints."""
        raise NotImplementedError

    def _gist(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {one_line(self._gist(), _LONGEST_REPR)}>"

    def __str__(self) -> str:
        return to_text(self.outline()).rstrip("\n")

    def _repr_markdown_(self) -> str:
        return to_markdown(self.outline())
