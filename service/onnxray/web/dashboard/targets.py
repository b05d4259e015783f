"""The deployment targets: the built-in ones and a team's own."""

import yaml
from flask import Blueprint, render_template, request

from onnxray.registry.reports import team_targets
from onnxray.registry.revisions import revision_of
from onnxray.targets import builtin_targets, describe_target, parse_target
from onnxray.web.context import current_registry

pages = Blueprint("targets", __name__)

_STARTER = """\
title: Our NPU
kind: delegate  # A node that it refuses falls back to the CPU. With `runtime`, the model is blocked.
opset_range: [11, 17]
dynamic_shapes: false
ops: [Add, Conv, MatMul, Relu]
"""


@pages.get("/targets")
def listing() -> str:
    built_in = builtin_targets()
    base = request.args.get("extends")
    return render_template(
        "targets/list.html",
        own=[each for each in team_targets.all_targets(current_registry()) if each.id not in built_in],
        built_in=list(built_in.values()),
        starter=f"extends: {base}\nremove: []  # Operators to take out.\n" if base in built_in else _STARTER,
    )


@pages.get("/targets/<target>")
def page(target: str) -> str:
    definition = (
        None if target in builtin_targets() else team_targets.find_definition(current_registry(), target)
    )
    found = builtin_targets()[target] if definition is None else parse_target(definition, target)
    return render_template(
        "targets/target.html",
        target=found,
        facts=describe_target(found),
        definition=definition
        and yaml.safe_dump(definition, sort_keys=False, default_flow_style=None, width=100),
        revision=revision_of(definition),
    )
