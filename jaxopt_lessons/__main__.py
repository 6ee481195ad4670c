"""The entry point of `jaxopt-lessons` and `python -m jaxopt_lessons`."""

import sys


def main() -> None:
    """Runs the command line, or says how to install what it needs."""
    try:
        from jaxopt_lessons.cli import app

        app(prog_name="jaxopt-lessons")
    except ModuleNotFoundError as error:
        sys.exit(
            f"jaxopt-lessons needs the lab extra ({error}).\n"
            'In a checkout, run:  pip install ".[lab]"\n'
            'Or, from its git URL:  pip install "jaxopt-lessons[lab] @ git+URL"'
        )


if __name__ == "__main__":
    main()
