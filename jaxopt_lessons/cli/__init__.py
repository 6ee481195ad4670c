"""The `jaxopt-lessons` command."""

from collections.abc import Callable

import typer

from jaxopt_lessons.cli import experiments, learning, output

app = typer.Typer(
    help="Lessons and experiments on optimizers, computed as you watch.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "list": learning.list_all,
    "run": learning.run,
    "starter": learning.starter,
    "check": learning.check,
    "compare": experiments.compare,
    "sweep": experiments.sweep,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(output.errors_as_messages()(_command))
