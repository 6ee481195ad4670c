"""What commands print and write."""

import contextlib
import io
import itertools
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import rich.box
import rich.console
import rich.table
import typer
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from jaxopt_lessons import lab


def console(*, stderr: bool = False) -> rich.console.Console:
    """A console that prints text as it is, and lets a pipe have long lines."""
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # A legacy code page has no η.
    width = None if stream.isatty() else 160
    return rich.console.Console(
        file=stream, width=width, markup=False, emoji=False, highlight=False
    )


def say(text: str, style: str = "", *, stderr: bool = False) -> None:
    """Prints a line without breaking it."""
    console(stderr=stderr).print(text, style=style, soft_wrap=True)


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    say(title, "bold")
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console().print(table, "")


@contextlib.contextmanager
def errors_as_messages() -> Iterator[None]:
    """Turns an error about the user's input into one line and exit status 2."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (ValueError, TypeError, OSError) as error:
        say(f"error: {error}", "red", stderr=True)
        raise typer.Exit(2) from error


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Prints each warning once, as one line with no file name or source code."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", lab.StandInWarning)
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        say(f"note: {message}", "yellow", stderr=True)


def plot_file(chosen: Path | None, stem: str, force: bool) -> Path:
    """Where a plot will go: the chosen file if it may be written, or else a name not yet taken."""
    if chosen is None:
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        chosen = next(file for name in names if not (file := Path(f"{name}.png")).exists())
    _require_format(chosen)
    if chosen.exists() and not force:
        raise ValueError(f"{chosen} exists; choose another name, or pass --force to replace it")
    require_writable(chosen)
    return chosen


def require_writable(file: Path) -> None:
    """Makes the file's folder, and fails now if writing the file would fail after the work."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        existed = file.exists()
        file.open("a").close()
    except OSError as error:
        raise ValueError(f"cannot write {file}: {error.strerror}: {error.filename}") from error
    if not existed:
        file.unlink()


def _require_format(file: Path) -> None:
    """Saves a small plot, since some formats need programs that may be missing, such as LaTeX."""
    advice = "end it in .png, .svg or .pdf"
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot tell the format of {file}; {advice}")
    sample = Figure((1, 1))
    sample.text(0, 0, "loss")
    with tempfile.TemporaryDirectory() as folder:
        try:
            sample.savefig(Path(folder, "sample").with_suffix(file.suffix))
        except Exception as error:  # Each format's writer has errors of its own.
            cause = str(error).partition("\n")[0]
            raise ValueError(f"cannot write {file.suffix} here ({cause}); {advice}") from error
