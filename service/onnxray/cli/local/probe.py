"""`onnxray probe`: writes a target from a runtime that is installed on this machine."""

import hashlib
import os
from pathlib import Path
from urllib.parse import quote

import click

from onnxray.cli.options import default_cache, read_by, runtime_options, token_option, usage_errors
from onnxray.client.arguments import service_url
from onnxray.client.errors import RequestError
from onnxray.client.service import Client
from onnxray.client.transport import json_body
from onnxray.probing.probes import operator_of
from onnxray.probing.runtime import CachedLoader, RuntimeLoader
from onnxray.probing.seeds import Seed, all_seeds
from onnxray.probing.target import ProbeError, probe_target
from onnxray.report.provider_options import recorded_options
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.client import RuntimeProcess
from onnxray.targets import Target, TargetError, parse_target
from onnxray.targets.definition.parsing import as_definition, one_per_line
from onnxray.text.cleaning import printable
from onnxray.text.suggestions import nearest_hint
from onnxray.text.units import plural

_RETRIES = 4
_PROGRESS_STEP = 1000


@click.command("probe")
@runtime_options
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write.",
)
@click.option("--operator", "operators", multiple=True, metavar="NAME", help="Probe only this operator.")
@click.option("--url", callback=read_by(service_url), help="Also store the target in this service.")
@click.option("--id", "target_id", help="The target's id there.  [default: the file's name]")
@token_option("admin")
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where each probe's result is kept.  [default: ~/.cache/onnxray/probes]",
)
def command(
    runtime: str,
    provider: str | None,
    provider_options: dict[str, str],
    unconfined: bool,
    output: Path,
    operators: tuple[str, ...],
    url: str | None,
    target_id: str | None,
    token: str | None,
    cache_dir: Path | None,
) -> None:
    """Write a target by running thousands of tiny models in a runtime on this machine.

    The target holds what the runtime refuses, and where its answers differ from ONNX Runtime's on the CPU.
    It can take hours, and carries on where it was interrupted. Exits 2 on bad usage, and 1 if the runtime loads
    nothing or the service does not store the target.
    """
    target_id = target_id or output.stem
    client = None if url is None else _client(url, token, target_id)
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise click.BadParameter(printable(f"{output} cannot be written."), param_hint="--output")
    process = RuntimeProcess(
        runtime, provider=provider, provider_options=provider_options, unconfined=unconfined
    )
    cache_dir = cache_dir or default_cache("probes")
    if recorded_options(provider_options) != provider_options:  # The cache knows only what is recorded.
        cache_dir /= hashlib.sha256(repr(sorted(provider_options.items())).encode()).hexdigest()[:16]
    target = _probe(process, operators, cache_dir)
    definition = as_definition(target)
    output.write_text(one_per_line(definition) + "\n")
    found = f"{plural(len(target.ops), 'operator')} from {plural(target.probes or 0, 'load')}"
    click.echo(printable(f"Wrote {output}: {target.title}, {found}."))
    if client is not None:
        try:
            client.request("PUT", f"/targets/{quote(target_id)}", body=json_body(definition))
        except RequestError as error:
            raise click.ClickException(printable(f"The service did not store it: {error}")) from None
        click.echo(printable(f"Stored it in {client.url} as {target_id}."))


def _client(url: str, token: str | None, target_id: str) -> Client:
    """Returns the service's client. The id is checked now, and not after the probing."""
    with usage_errors(TargetError, option="--id"):
        parse_target(["Relu"], target_id)
    return Client(url, token, _RETRIES, scope="admin")


def _probe(process: RuntimeProcess, operators: tuple[str, ...], cache_dir: Path) -> Target:
    with process:
        try:
            loader = RuntimeLoader(process)
        except RuntimeFailure as failure:
            raise click.UsageError(printable(failure.message)) from None
        try:
            base, seeds = loader.blank_target(), _seeds(operators)
            cached = CachedLoader(loader, cache_dir, seeds)
            return probe_target(base, seeds, cached, _show_progress, blames_types=not operators)
        except (ProbeError, OSError) as error:
            raise click.ClickException(printable(f"{loader.identity} cannot be probed. {error}")) from None


def _seeds(operators: tuple[str, ...]) -> list[Seed]:
    seeds = all_seeds()
    names = [operator_of(seed.model).removeprefix("::") for seed in seeds]
    for operator in operators:
        if not operator or operator not in names:
            message = f'there is no probe for "{operator}".{nearest_hint(operator, set(names) - {""})}'
            raise click.BadParameter(printable(message), param_hint="--operator")
    return [seed for seed, name in zip(seeds, names, strict=True) if name in operators or not operators]


def _show_progress(done: int, total: int) -> None:
    if done % _PROGRESS_STEP == 0:
        click.echo(f"Tried {done:,} of the {total:,} models in this round.", err=True)
