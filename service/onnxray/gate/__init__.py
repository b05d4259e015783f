"""Report, runs and policy -> verdict. Nothing here opens a model."""

from onnxray.gate.checking import check
from onnxray.gate.evidence import Evidence, EvidenceLostError, Missing, Plan, Why, plan
from onnxray.gate.policy import STARTER_POLICY, Policy, PolicyError, RunRule, default_policy
from onnxray.gate.policy_parser import parse_policy
from onnxray.gate.rule_names import RuleName
from onnxray.gate.verdict import Acceptance, Baseline, Breach, Cause, Verdict, apply_acceptances, breaches_of

__all__ = [
    "STARTER_POLICY",
    "Acceptance",
    "Baseline",
    "Breach",
    "Cause",
    "Evidence",
    "EvidenceLostError",
    "Missing",
    "Plan",
    "Policy",
    "PolicyError",
    "RuleName",
    "RunRule",
    "Verdict",
    "Why",
    "apply_acceptances",
    "breaches_of",
    "check",
    "default_policy",
    "parse_policy",
    "plan",
]
