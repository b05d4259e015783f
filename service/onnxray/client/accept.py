"""`onnxray accept`: let an intended regression through, in this version and the builds that follow it."""

from __future__ import annotations

from argparse import ArgumentTypeError, Namespace

from onnxray.client.arguments import Parser, add_service_options, model_name
from onnxray.client.errors import PASSED, RequestError
from onnxray.client.service import Client, version_path
from onnxray.client.transport import json_body
from onnxray.text.blocks import Bullets, Paragraph
from onnxray.text.plain import print_text, to_text

DESCRIPTION = """Accept the rules that a version's recorded verdict failed.

The acceptance also covers the later commits of its pull request and its merge, if they are no worse.
Exits 0 if it was stored, 2 on bad usage, and 4 if the service is unreachable or refuses."""


def add_arguments(parser: Parser) -> None:
    parser.argument("version", "MODEL@REF", "As the verdict names it.", type=_address)
    parser.argument("reason", "REASON", "Why the regression is intended.", type=_reason)
    parser.switch("--bundle", "The name is a bundle's. Needed only if a model has that name too.")
    add_service_options(parser)


def run(options: Namespace) -> int:
    client = Client(options.url, options.token, options.retries)
    model, ref = options.version
    # By its label from here on, since an alias can move between two requests.
    kind, label = _find(client, model, ref, ["bundle"] if options.bundle else ["model", "bundle"])
    path = version_path(model, label, kind)
    body = json_body({"reason": options.reason, "lasting": True})
    acceptance = client.fetch(["rules", "lasting"], "POST", f"{path}/acceptances", body=body)
    next_step = "Run the build again. " + (
        "This change's later commits and its merge pass too, if they are no worse."
        if acceptance["lasting"]
        else "This covers no later version, since the rules could not be checked."
    )
    accepted = Bullets(f"Accepted for {model}@{label}", acceptance["rules"])
    print_text(to_text([accepted, Paragraph(next_step), Paragraph(client.url + path, "Report")]))
    return PASSED


def _find(client: Client, name: str, ref: str, kinds: list[str]) -> tuple[str, str]:
    """Returns the first of these kinds that has such a name, and the label of its version."""
    absences = []
    for kind in kinds:
        try:
            return kind, client.fetch(["version"], "GET", version_path(name, ref, kind))["version"]
        except RequestError as error:
            if error.code != f"{kind}_not_found":
                raise
            absences.append(error)
    raise absences[0]


def _address(text: str) -> tuple[str, str]:
    model, _, ref = text.partition("@")
    if not ref:
        raise ArgumentTypeError("name the version too, as in minilm@8.")
    return model_name(model), ref


def _reason(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("say why the regression is intended.")
    return text.strip()
