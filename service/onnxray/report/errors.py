"""The one error that a file can cause."""


class ModelError(Exception):
    """The file cannot be analysed. `code` is stable; `message` names the cause and the remedy."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message
