"""Reads a policy as someone typed it."""

from collections.abc import Collection, Mapping

import msgspec

from onnxray.gate.language.schema import NOTHING, PolicySection
from onnxray.gate.policy import MAX_POLICY_BYTES, Policy, PolicyError
from onnxray.text.cleaning import clean_text
from onnxray.text.schema import one_of, validate
from onnxray.text.typed_files import DocumentError, load_document


def parse_policy(
    source: bytes | str | Mapping[str, object],
    known_targets: Collection[str] | None = None,
    language: type[PolicySection] = PolicySection,
) -> Policy:
    """Read YAML, JSON or a mapping. Target names are checked only if `known_targets` is given."""
    try:
        document = load_document(source, MAX_POLICY_BYTES) if isinstance(source, bytes | str) else source
        if document in NOTHING:
            raise PolicyError("The policy is empty. Give it limits, targets, forbid or run.")
        policy: Policy = validate(language(), document, "policy")
    except DocumentError as error:
        raise PolicyError(clean_text(str(error))) from None
    if known_targets is not None:
        check_target_names(policy, known_targets)
    if len(msgspec.json.format(msgspec.json.encode(policy))) > MAX_POLICY_BYTES:
        raise PolicyError(
            f"Spelled out, the policy is above {MAX_POLICY_BYTES // 1024} KiB. Use fewer rules."
        )
    return policy


def check_target_names(policy: Policy, known: Collection[str]) -> None:
    """Gives the policy's targets the letter case of the known ones. Raises PolicyError for an unknown one."""
    try:
        for required in policy.targets:
            required.target = one_of(known, "target", required.target)
    except ValueError as error:
        raise PolicyError(f"targets: {error}") from None
