"""Why a request is refused. Each kind has one HTTP status."""


class Refusal(Exception):
    """`code` is stable; `detail` names the cause and the remedy."""

    status = 400

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail


class Unauthorized(Refusal):
    status = 401


class NotAllowed(Refusal):
    status = 403


class NotFound(Refusal):
    status = 404


class TimedOut(Refusal):
    status = 408


class Conflict(Refusal):
    status = 409


class Gone(Refusal):
    status = 410


class Changed(Refusal):
    status = 412


class TooLarge(Refusal):
    status = 413


class Invalid(Refusal):
    status = 422


class Busy(Refusal):
    status = 429


def deleted() -> NotFound:
    return NotFound("version_not_found", "The version has just been deleted.")
