"""ONNX's own one-operator test models, with their inputs and real outputs."""

import warnings
from functools import cache


@cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if case.model is not None]
