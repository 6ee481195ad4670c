"""The commands for a learner: list, run, starter and check."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from jaxopt_lessons import lab, lessons
from jaxopt_lessons.cli import output, values, words
from jaxopt_lessons.lessons import cast, exercises, report
from jaxopt_lessons.lessons.claims import Claim

_STYLES = {"right": "green", "wrong": "red", "not started": "dim", "missing": "dim"}


def list_all() -> None:
    """Name the lessons, exercises, problems and optimizers."""
    rows = [(name, lessons.title(name)) for name in lessons.LESSONS]
    output.print_table("Lessons", ["name", "title"], rows)
    output.say(f"Exercises: {', '.join(exercises.EXERCISES)}")
    output.say(f"Problems: {', '.join(lab.problems.PROBLEMS)}")
    output.say(f"Optimizers: {', '.join(cast.OPTIMIZERS)}")


def run(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[LESSON]...", help="All by default.")
    ] = None,
    out: Annotated[
        Path, typer.Option(parser=values.path, metavar="DIR", help="The folder for index.html.")
    ] = Path("lessons"),
    force: Annotated[bool, typer.Option("--force", help="Replace any other index.html.")] = False,
) -> None:
    """Run lessons, check their claims and write them as a web page. Exits 1 if a claim fails."""
    chosen = [words.choose(name, lessons.LESSONS, "lesson") for name in names or lessons.LESSONS]
    page = out / "index.html"
    if page.exists() and not force and report.SIGNATURE.encode() not in page.read_bytes():
        raise ValueError(f"{page} is not a page of lessons; choose another --out, or pass --force")
    output.require_writable(page)

    taught, verdicts = {}, []
    for name in dict.fromkeys(chosen):
        with output.console(stderr=True).status(f"Running {name}"):
            taught[name] = list(lessons.LESSONS[name].teach())
        claims = [part for part in taught[name] if isinstance(part, Claim)]
        rows = [
            (c.text, c.expected.text, c.measured, "ok" if c.holds else "FAILED") for c in claims
        ]
        output.print_table(lessons.title(name), ["claim", "expected", "measured", ""], rows)
        verdicts += [claim.holds for claim in claims]
    page.write_text(report.render(taught), encoding="utf-8")
    summary = f"{sum(verdicts)} of {len(verdicts)} claims hold. Open {page}"
    output.say(summary, "green" if all(verdicts) else "red")
    raise typer.Exit(0 if all(verdicts) else 1)


def starter(
    file: Annotated[Path, typer.Argument(parser=values.path, help="The file to create.")] = Path(
        "steps.py"
    ),
) -> None:
    """Write a file of exercises to fill in. Never overwrites."""
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(exercises.starter())
    except FileExistsError:
        raise ValueError(f"{file} exists and was left as it is; choose another name") from None
    output.say(f"Wrote {file}. Fill it in, then run: jaxopt-lessons check {shlex.quote(str(file))}")


def check(
    file: Annotated[
        Path, typer.Argument(parser=values.path, help="Your solutions, as a Python file.")
    ],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[EXERCISE]...", help="By default, those that you have started."),
    ] = None,
) -> None:
    """Run your file and check its optimizer steps. Exits 0 if they are right."""
    known = exercises.EXERCISES
    chosen = [words.choose(name, known, "exercise") for name in names or known]
    if not file.is_file():
        raise ValueError(f"{file} is not a file; `jaxopt-lessons starter` writes one to fill in")
    verdicts = exercises.check_file(file, chosen)
    for verdict in verdicts:
        output.say(f"{verdict.function}: {verdict.status}", _STYLES[verdict.status])
        for line in verdict.lines:
            output.say(f"  {line}")
    statuses = {verdict.status for verdict in verdicts}
    if not statuses & {"right", "wrong"}:
        output.say(f"Nothing to check yet. Begin with {known[chosen[0]].signature}.")
    required = statuses if names else statuses & {"right", "wrong"}
    raise typer.Exit(0 if required == {"right"} else 1)
