"""The entry point. A subcommand is imported only when it runs, so `push` and `web` never load onnx."""

from importlib import import_module

import click

from onnxray import __version__

# Each subcommand's module in this package, and its name there.
_COMMANDS = {
    "analyze": ("local.analyze", "command"),
    "diff": ("local.diff", "command"),
    "run": ("local.run", "command"),
    "check": ("local.check", "command"),
    "fix": ("local.fix", "command"),
    "probe": ("local.probe", "command"),
    "push": ("client_commands", "push"),
    "accept": ("client_commands", "accept"),
    "runner": ("runner.command", "command"),
    "serve": ("serve", "command"),
    "token": ("server_commands", "token"),
    "migrate": ("server_commands", "migrate"),
    "web": ("server_commands", "web"),
    "worker": ("server_commands", "worker"),
    "sweeper": ("server_commands", "sweeper"),
    "openapi": ("server_commands", "openapi"),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name]
        command: click.Command = getattr(import_module(f"onnxray.cli.{module}"), name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="onnxray")
def cli() -> None:
    """Analyse, run, compare, gate and fix ONNX models.

    Start with `onnxray analyze model.onnx`. The commands from analyze to probe need no server.
    """


def main() -> None:
    cli(prog_name="onnxray")
