"""`push` and `accept` as subcommands. They read their own options, since the one-file client has no click."""

import click

from onnxray.client.main import main, parser_for


class _ClientCommand(click.Command):
    def __init__(self, name: str) -> None:
        parser = parser_for(name)
        super().__init__(name, help=parser.description)
        # click only describes these, for shell completion and for whatever lists a command's options.
        for action in parser.declared:
            if flags := action.option_strings:
                variable, is_switch = parser.variables.get(flags[0]), action.nargs == 0
                self.params.append(
                    click.Option(
                        flags,
                        required=action.required,
                        envvar=variable,
                        is_flag=is_switch or None,
                        help=action.help,
                    )
                )
            else:
                self.params.append(click.Argument([action.dest]))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        ctx.args = args
        return args

    def invoke(self, ctx: click.Context) -> None:
        ctx.exit(main([str(self.name), *ctx.args]))


push = _ClientCommand("push")
accept = _ClientCommand("accept")
