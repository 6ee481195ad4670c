"""The manual runs as it is written, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.presets.conftest import require

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(name, language):
    text = PAGES[name].read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_python(folder, *arguments):
    environment = os.environ | {"MPLBACKEND": "agg", "KERAS_HOME": str(folder)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_the_python_on_a_page_runs(name, tmp_path):
    code = "\n".join(blocks(name, "python"))
    for framework in set(re.findall(r"^import (torch|keras)$", code, re.MULTILINE)):
        require(framework)
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    run_python(tmp_path, "page.py")


@pytest.mark.parametrize("line", "".join(blocks("lab.md", "sh")).splitlines())
def test_a_command_of_the_lab_runs(line, tmp_path):
    run_python(tmp_path, "-m", "jaxopt_lessons", *shlex.split(line)[1:])
    assert list(tmp_path.glob("*.png"))


def test_the_benchmark_prints_a_ratio_for_each_row(tmp_path):
    options = "--tables", "precision", "--trees", "mlp", "--seconds", "0"
    output = run_python(tmp_path, ROOT / "benchmarks/steps.py", *options)
    assert len(re.findall(r"^\| [\w, ]+ \| \d+\.\d\d ±", output, re.MULTILINE)) == 6


def test_the_api_page_matches_the_docstrings():
    page = runpy.run_path(ROOT / "docs/make_api.py")["page"]()
    assert PAGES["api.md"].read_text(encoding="utf-8") == page, "Run python docs/make_api.py"


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
