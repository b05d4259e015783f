"""The log of a fix's steps. The command shows it once a fix is long, and a worker writes it to its own log."""

import logging

PROGRESS = logging.getLogger("onnxray.fixing.progress")


def report_progress(step: str) -> None:
    """Says what begins now, such as "Rewriting for tract, round 2"."""
    PROGRESS.info("%s", step)
