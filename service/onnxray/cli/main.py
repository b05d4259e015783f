"""The entry point. A subcommand is imported only when it runs, so `push` and `web` never load onnx."""

import gc
import sys
from pkgutil import resolve_name

import click

from onnxray import __version__
from onnxray.garbage import without_garbage_collection

# Each subcommand's place in this package, and its line in --help, which so has to import none of them.
_COMMANDS = {
    "analyze": ("local.analyze:command", "Report on a model."),
    "diff": ("local.diff:command", "Say what changed between two models."),
    "run": ("local.run:command", "Run a model, and report its outputs, latency and faults."),
    "check": ("local.check:command", "Judge a model by a policy."),
    "fix": ("local.fix:command", "Write a cleaned, rewritten or quantized copy of a model."),
    "probe": ("local.probe:command", "Write a target from a runtime on this machine."),
    "push": ("client_commands:push", "Upload a model or a bundle, and gate the build on it."),
    "accept": ("client_commands:accept", "Accept the rules that a version failed."),
    "runner": ("runner.command:command", "Serve runs on this machine."),
    "serve": ("serve:command", "Migrate, then run the web server, the workers and the sweeper."),
    "token": ("server_commands:token", "Create, list and revoke tokens."),
    "migrate": ("server_commands:migrate", "Bring the database to this release's schema."),
    "web": ("server_commands:web", "Run the API and the dashboard."),
    "worker": ("server_commands:worker", "Run one worker."),
    "sweeper": ("server_commands:sweeper", "Recover lost jobs and remove unused files."),
    "openapi": ("server_commands:openapi", "Print the API's OpenAPI description."),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = resolve_name(f"onnxray.cli.{_COMMANDS[cmd_name][0]}")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="onnxray")
def cli() -> None:
    """Analyse, run, compare, gate and fix ONNX models.

    Start with `onnxray analyze model.onnx`. The commands from analyze to probe need no server.
    """


def main() -> None:
    """What is imported lives to the end, and the exit frees everything, so the collector is spared both."""
    with without_garbage_collection():
        cli.get_command(click.Context(cli), "".join(sys.argv[1:2]))
        gc.freeze()
    try:
        cli(prog_name="onnxray")
    finally:
        gc.freeze()
