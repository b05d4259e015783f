"""The ways in which a fix ends early."""

from onnxray.report.fixes import Obstacle


class OptionsError(ValueError):
    """The options do not fit each other or the model. The message says what to change."""


class CannotFixError(Exception):
    """The goal cannot be met. `fix_model` turns this into an answer."""

    def __init__(self, *obstacles: Obstacle) -> None:
        super().__init__(obstacles[0].reason)
        self.obstacles = list(obstacles)


class BlockedError(CannotFixError):
    """The target's facts predict that it refuses the model."""


class EngineFaultError(CannotFixError):
    """The target's real engine refuses the model or gets it wrong, in every form that was tried."""
