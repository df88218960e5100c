"""The entry point: gathers the commands, and turns an expected failure into one message."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from cluster.errors import BatonError
from deploy.cli import admin, batch, client, fit, load, plan, rollout, serve, simulate, soak
from deploy.cli.vllm_arguments import AcceptsVllmArguments
from loadgen.errors import LoadError


class _Commands(TyperGroup):
    """Adds `baton bench` only when it is asked for, so that no other command imports the benchmarks."""

    def list_commands(self, ctx: Any) -> list[str]:  # noqa: ANN401  # Typer does not export click's types.
        return [*super().list_commands(ctx), "bench"]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:  # noqa: ANN401
        if cmd_name != "bench":
            return super().get_command(ctx, cmd_name)
        from loadgen.bench import cli

        return typer.main.get_command(cli.app)


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=AcceptsVllmArguments)(serve.serve)
app.command()(client.generate)
app.command()(client.chat)
app.command()(admin.status)
app.command()(admin.drain)
app.command()(admin.scale)
app.command()(rollout.rollout)
app.command()(fit.fit)
app.command()(batch.batch)
app.command()(load.load)
app.command()(load.report)
app.command()(soak.soak)
app.command()(simulate.simulate)
app.command()(plan.plan)


def _show_version(asked: bool) -> None:
    if not asked:
        return
    from importlib.metadata import PackageNotFoundError, version

    try:
        print(f"baton {version('baton-serve')}")
    except PackageNotFoundError:
        raise BatonError("this checkout is not installed, so its version is only in pyproject.toml") from None
    raise typer.Exit


@app.callback()
def _baton(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """A disaggregated LLM serving cluster."""


def main() -> None:
    try:
        app()
    except BatonError as error:
        sys.exit(f"baton: {error}")
    except LoadError as error:
        from loadgen.report.terminal import plain

        sys.exit(f"baton: {plain(str(error)).plain}")  # The message may quote what a server sent.


if __name__ == "__main__":
    main()
