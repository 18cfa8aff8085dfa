"""The command line. Each command is a thin file that imports what is heavy only when it runs."""

import sys

import typer

from fastfill.cli.annotate import annotate
from fastfill.cli.console import describe, say
from fastfill.cli.doctor import doctor
from fastfill.cli.edit import edit
from fastfill.cli.evaluate import evaluate
from fastfill.cli.export import export
from fastfill.cli.fill import fill
from fastfill.cli.latency import latency
from fastfill.cli.paste import paste
from fastfill.cli.paste_static import paste_static
from fastfill.cli.serve import serve
from fastfill.cli.train import train
from fastfill.errors import InputError
from fastfill.io.pixel_limit import own_pixel_limit

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(fill)
app.add_typer(edit, name="edit")
app.command()(annotate)
app.command()(train)
app.command()(evaluate)
app.command()(paste)
app.command()(paste_static)
app.command()(serve)
app.command()(export)
app.command()(latency)
app.command()(doctor)


@app.callback()
def root(context: typer.Context) -> None:
    """Train, run and deploy guided image inpainting."""
    context.with_resource(own_pixel_limit())


def main() -> None:
    """Run the command line. Bad input and failed file access end in one line and exit status 1."""
    try:
        app(prog_name="fastfill")
    except (InputError, OSError) as error:
        say(f"error: {describe(error)}")
        sys.exit(1)
