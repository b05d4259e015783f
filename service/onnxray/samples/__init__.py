"""A user's samples: inputs for a model, and perhaps the outputs that they expect.

The web process imports this package, so it needs numpy and not onnx. Nothing is ever unpickled.
"""

from onnxray.samples.fitting import FittedCase, check_fit, first_input_shapes, fit_case
from onnxray.samples.reading import describe_samples, read_samples
from onnxray.samples.recording import Samples
from onnxray.samples.records import (
    MAX_ARRAYS,
    MAX_CASES,
    MAX_SAMPLES_BYTES,
    ArraySummary,
    Case,
    CaseSummary,
    SamplesError,
    SampleSummary,
)

__all__ = [
    "MAX_ARRAYS",
    "MAX_CASES",
    "MAX_SAMPLES_BYTES",
    "ArraySummary",
    "Case",
    "CaseSummary",
    "FittedCase",
    "SampleSummary",
    "Samples",
    "SamplesError",
    "check_fit",
    "describe_samples",
    "first_input_shapes",
    "fit_case",
    "read_samples",
]
