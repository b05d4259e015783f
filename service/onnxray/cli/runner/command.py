"""`onnxray runner`: its options, and the loop that asks for jobs."""

import logging
import os
import re
import signal
import time
from contextlib import closing
from pathlib import Path
from typing import NoReturn

import click

from onnxray import logs
from onnxray.cli.options import (
    bytes_option,
    default_cache,
    memory_option,
    read_by,
    runtime_options,
    token_option,
    usage_errors,
)
from onnxray.cli.runner.attempt import JobAttempt
from onnxray.cli.runner.cache import CacheError, FileCache
from onnxray.cli.runner.connection import Connection, until_answered
from onnxray.cli.runner.task import Engine
from onnxray.client.arguments import service_url
from onnxray.client.errors import RequestError
from onnxray.client.service import pause_after
from onnxray.report.runners import RunnerDescription
from onnxray.running.options import this_machine
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.client import RuntimeProcess
from onnxray.settings import Settings, SettingsError
from onnxray.text.cleaning import printable
from onnxray.text.names import LABEL

_log = logging.getLogger(__name__)


def _name(text: str) -> str:
    if not re.fullmatch(LABEL, text):
        raise ValueError("use up to 128 letters, digits, '.', '_', '+' or '-', as in jetson-orin.")
    return text


@click.command("runner")
@click.option(
    "--url",
    required=True,
    envvar="ONNXRAY_URL",
    show_envvar=True,
    callback=read_by(service_url),
    help="The service.",
)
@click.option("--name", required=True, callback=read_by(_name), help="What policies call this runner.")
@runtime_options
@token_option("runner")
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where fetched files are kept.  [default: ~/.cache/onnxray/runners/NAME]",
)
@bytes_option("--cache-size", "10GiB", "The cache's limit.")
@memory_option()
def command(
    url: str,
    name: str,
    runtime: str,
    provider: str | None,
    provider_options: dict[str, str],
    unconfined: bool,
    token: str | None,
    cache_dir: Path | None,
    cache_size: int,
    memory: int,
) -> None:
    """Serve runs on this machine, until it is stopped.

    It makes only outgoing requests, and outlasts any outage. It exits 1 if the service turns it away.
    """
    with RuntimeProcess(runtime, None, provider, provider_options, unconfined=unconfined) as process:
        with usage_errors(RuntimeFailure):
            identity = process.identify()
        engine = Engine(identity, provider_options, unconfined, memory)
    description = RunnerDescription(engine.runtime, this_machine())
    connection = Connection(url, name, token)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    try:
        logs.configure(Settings.from_environment({"ONNXRAY_LOG_FORMAT": "text", **os.environ}), "runner")
        folder = (cache_dir or default_cache("runners", name)).expanduser().absolute()
        with closing(FileCache(folder, cache_size)) as cache:
            until_answered(lambda: connection.register(description))
            _log.info("Ready for jobs", extra=logs.fields(name=name, runtime=description.runtime.in_words))
            if process.why_not_confined:
                _log.warning("The runtime is not confined. %s", process.why_not_confined)
            _serve(connection, cache, engine)
    except KeyboardInterrupt:
        _log.info("Stopped")
    except (RequestError, CacheError, SettingsError, OSError) as error:
        raise click.ClickException(printable(str(error))) from None


def _serve(connection: Connection, cache: FileCache, engine: Engine) -> NoReturn:
    while True:
        asked_at = time.monotonic()
        try:
            offer = until_answered(lambda: connection.claim(engine.runtime))
            if offer.job:
                logs.context.set({"run": offer.job.run, "version": offer.job.head.name})
                _log.info("Took a job")
                JobAttempt(connection, cache, offer.job, engine).run()
            elif not offer.ask_again:
                pause_after(asked_at)
        except RequestError as error:
            if error.code is not None:
                raise
            # The URL has worked, so this is a proxy or a hotel's sign-in page, and will pass.
            _log.warning("%s The runner keeps trying.", error)
            time.sleep(5)
        finally:
            logs.context.set({})
