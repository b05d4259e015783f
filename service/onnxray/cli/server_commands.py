"""The commands that run one role of the service, or manage it: they work on its database and settings.

Each imports only what it runs, so that the web process never loads onnx.
"""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxray import logs
from onnxray.broker import QUEUES, Queue
from onnxray.settings import Settings, SettingsError, misspelt_variables

if TYPE_CHECKING:
    from onnxray.registry import Registry
    from onnxray.registry.access import Scope

_log = logging.getLogger(__name__)

data_dir_option = click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="ONNXRAY_DATA_DIR",
    show_envvar=True,
    default=Settings.data_dir,
    show_default=True,
    help="Holds the database, the queue and the files, unless their URLs are set.",
)
port_option = click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free port."
)
host_option = click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")


@contextmanager
def open_registry(data_dir: Path, role: str, *, migrating: bool = False) -> Iterator["Registry"]:
    """Gives the registry, with its schema checked or migrated and no connection open. Failures become messages."""
    from onnxray.db.engine import OUTAGES, describe_outage
    from onnxray.db.migrate import SchemaError, check_schema, migrate
    from onnxray.registry import Registry
    from onnxray.registry.errors import Refusal

    try:
        settings = replace(Settings.from_environment(), data_dir=data_dir.expanduser())
        logs.configure(settings, role)
        for wrong, right in misspelt_variables().items():
            _log.warning("%s is no setting. Did you mean %s?", wrong, right)
        registry = Registry(settings)
        if migrating and not settings.database_url:
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not settings.database_url and not settings.data_dir.is_dir():
            raise SchemaError(
                f"There is no database in {settings.data_dir}. "
                "Give the --data-dir that the service uses, or run `onnxray migrate`."
            )
        (migrate if migrating else check_schema)(registry.database)
        registry.database.engine.dispose()
        yield registry
    except (SettingsError, SchemaError, Refusal, OSError) as error:
        raise click.ClickException(str(error)) from error
    except OUTAGES as error:
        raise click.ClickException(f"The database cannot be used: {describe_outage(error)}") from error


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise click.ClickException(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error


@click.command()
@data_dir_option
def migrate(data_dir: Path) -> None:
    """Bring the database to this release's schema."""
    with open_registry(data_dir, "migrate", migrating=True):
        click.echo("The database is up to date.")


@click.command()
@host_option
@port_option
@data_dir_option
@click.option("--socket-fd", type=int, hidden=True, help="A listening socket, from `onnxray serve`.")
def web(host: str, port: int, data_dir: Path, socket_fd: int | None) -> None:
    """Run the API and the dashboard."""
    from onnxray.web.server import run_web

    with open_registry(data_dir, "web") as registry:
        run_web(registry, listen(host, port) if socket_fd is None else socket.socket(fileno=socket_fd))


def _queues(_context: click.Context, _option: click.Parameter, text: str) -> list[Queue]:
    names = text.lower().replace(",", " ").split()
    for name in names or [""]:
        if name not in QUEUES:
            raise click.BadParameter(f"there is no queue {name!r}. The queues are {', '.join(QUEUES)}.")
    return [queue for queue in QUEUES if queue in names]


@click.command()
@data_dir_option
@click.option(
    "--queues",
    default=",".join(QUEUES),
    show_default=True,
    callback=_queues,
    help="The queues to take jobs from, separated by commas.",
)
def worker(data_dir: Path, queues: list[Queue]) -> None:
    """Run one worker, which does one job at a time."""
    # Before numpy is loaded: its pool of threads would reserve memory, and not survive a fork.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from onnxray_workers.worker import run_worker

    with open_registry(data_dir, "worker") as registry:
        run_worker(registry, queues)


@click.command()
@data_dir_option
def sweeper(data_dir: Path) -> None:
    """Recover lost jobs and remove unused files."""
    from onnxray_workers.sweeper import run_sweeper

    with open_registry(data_dir, "sweeper") as registry:
        run_sweeper(registry)


@click.command()
def openapi() -> None:
    """Print the API's OpenAPI description."""
    from onnxray.registry import Registry
    from onnxray.web.api import openapi_yaml
    from onnxray.web.app import create_app

    click.echo(openapi_yaml(create_app(Registry(Settings()))), nl=False)


@click.group()
def token() -> None:
    """Create, list and revoke tokens."""


@token.command()
@click.argument("name")
@click.option(
    "--scope",
    type=click.Choice(["read", "write", "admin", "runner"]),
    default="read",
    show_default=True,
    help="write also uploads and sets aliases and policies; admin also deletes and defines targets; "
    "runner only serves runs, with `onnxray runner`.",
)
@click.option(
    "--models", multiple=True, metavar="PATTERN", help="Limit it to these models, as in 'vision-*,bert'."
)
@data_dir_option
def create(name: str, scope: "Scope", models: tuple[str, ...], data_dir: Path) -> None:
    """Print a new token. It cannot be shown again."""
    from onnxray.registry.access import create_token

    with open_registry(data_dir, "token") as registry:
        click.echo(create_token(registry, name, scope, ",".join(models) if models else None))


@token.command("list")
@data_dir_option
def list_all(data_dir: Path) -> None:
    """List tokens, without their secrets."""
    from onnxray.registry.access import list_tokens

    rows = [("NAME", "SCOPE", "MODELS", "CREATED")]
    with open_registry(data_dir, "token") as registry:
        for each in list_tokens(registry):
            access = each.access
            rows.append((str(access.name), access.scope, access.pattern or "*", f"{each.created_at:%F %T}Z"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@token.command()
@click.argument("name")
@data_dir_option
def revoke(name: str, data_dir: Path) -> None:
    """End a token and its browser sessions, at once."""
    from onnxray.registry.access import revoke_token

    with open_registry(data_dir, "token") as registry:
        revoke_token(registry, name)
    click.echo(f"Revoked {name}.")
