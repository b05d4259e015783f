"""Examples for the OpenAPI description. A test holds each to its schema."""

from typing import Any

_POLICY = {
    "baseline": "production",
    "limits": {"file_bytes": {"max": "100MB", "max_increase": "5%"}},
    "targets": ["ort-cpu-1.20"],
    "forbid": ["breaking_change", "non_finite_weights"],
}
_TARGET = {"title": "Our NPU", "ops": ["Add", "Conv", "MatMul", "Relu"]}


def _yaml_or_json(example: object) -> dict[str, Any]:
    kinds = ("application/json", "application/yaml")
    return {kind: {"schema": {"type": "object"}, "example": example} for kind in kinds}


POLICY_BODY = _yaml_or_json(_POLICY)
BUNDLE_POLICY_BODY = _yaml_or_json(
    {"total": {"file_bytes": "500MB"}, "parts": {"*_int8": {"limits": {"file_bytes": "60MB"}}}}
)
TARGET_BODY = _yaml_or_json(_TARGET)

_PAGE = "http://localhost:8000/models/tiny/versions/1"
_URL = "http://localhost:8000/api/v1/models/tiny/versions/1"
_PARTS = (
    "structure",
    "nodes",
    "tensors",
    "findings",
    "size",
    "compatibility",
    "files",
    "check",
    "runs",
    "fixes",
    "scenarios",
)
_VERSION = {
    "model": "tiny",
    "version": "1",
    "status": "succeeded",
    "error": None,
    "summary": {
        "file_bytes": 32884,
        "ir_version": 8,
        "opset": 17,
        "producer": "pytorch 2.5.0",
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 128]}],
        "outputs": [{"name": "y", "dtype": "float32", "shape": ["batch", 64]}],
        "node_count": 1,
        "parameter_count": 8192,
        "weight_bytes": 32768,
        "macs": 8192,
        "macs_complete": True,
        "peak_activation_bytes": 768,
        "peak_activation_complete": True,
        "dims": {"batch": 1},
        "assumed_dims": ["batch"],
        "pinned_dims": {},
        "implied_dims": [],
        "values": {},
        "working_memory_bytes": 768,
        "working_memory_complete": True,
        "kv_cache_bytes_per_token": None,
        "tree_count": None,
        "tree_node_count": None,
        "attribute_parameter_count": 0,
    },
    "finding_counts": {"error": 0, "warning": 0, "info": 0},
    "sha256": "5e" * 32,
    "commit": "9fceb02",
    "branch": "main",
    "build_url": "https://ci.example.com/builds/7",
    "tags": {"team": "search"},
    "aliases": ["production"],
    "created_at": "2026-01-31T12:00:00Z",
    "analysed_at": "2026-01-31T12:00:01Z",
    "analyser_version": "0.2.0",
    "files_kept": True,
    "pushed_to": None,
    "data_complete": True,
    "pull_request": None,
    "base_branch": None,
    "derived_from": None,
    "verdict": "passed",
    "links": {"self": _URL, **{part: f"{_URL}/{part}" for part in _PARTS}, "dashboard": _PAGE},
}


def _list(item: object) -> dict[str, object]:
    return {"items": [item], "total": 1, "total_complete": True, "next": None}


# By the name of the answer's record type.
ANSWERS: dict[str, object] = {
    "Version": _VERSION,
    "VersionList": _list(_VERSION),
    "Alias": {"alias": "production", "version": "1", "updated_at": "2026-01-31T12:05:00Z"},
    "UploadedFileList": _list({"path": "model.onnx", "role": "model", "bytes": 32884, "sha256": "5e" * 32}),
    "FindingList": _list(
        {
            "code": "unused_initializer",
            "severity": "warning",
            "message": "1 initializer is never used.",
            "advice": "Remove it from the export.",
            "count": 1,
            "places": [{"name": "old_bias", "node_id": None, "tensor_id": 1}],
        }
    ),
    "Verdict": {
        "passed": False,
        "baseline": "1",
        "headline": "Failed against baseline 1. Of 1 rule: 1 failed.",
        "results": [
            {
                "rule": "limits.file_bytes.max",
                "passed": False,
                "status": "failed",
                "message": "File size: 120 MB; the maximum is 100 MB.",
                "accepted_because": None,
                "accepted_by": None,
                "causes": [],
                "breach": None,
                "inherited_breach": None,
                "quotes": [],
            }
        ],
        "policy": None,
        "baseline_commit": "9fceb02",
        "baseline_branch": "main",
        "findings": [],
        "unchanged": False,
        "measurements": [],
        "answers": [],
        "bases": {},
    },
}
