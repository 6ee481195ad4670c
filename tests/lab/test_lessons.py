import html
import re
import types

import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxopt_lessons import lessons
from jaxopt_lessons.lessons.claims import NEVER, Claim, at_least, at_most, near

# A lesson takes up to ten seconds, so only the quickest runs unless slow tests are asked for.
NAMES = [
    pytest.param(name, marks=[] if name == "adadelta" else pytest.mark.slow)
    for name in lessons.LESSONS
]


@pytest.fixture
def axis_labels(monkeypatch):
    """The label of every axis that is saved as a picture."""
    labels, save = [], Figure.savefig

    def note_and_save(figure, *arguments, **options):
        labels.extend(label for ax in figure.axes for label in (ax.get_xlabel(), ax.get_ylabel()))
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", note_and_save)
    return labels


@pytest.mark.parametrize("name", NAMES)
def test_every_claim_holds_and_the_page_needs_no_network(name, command, tmp_path, axis_labels):
    result = command("run", name.upper(), "--out", "site")
    assert result.exit_code == 0, result.output
    page = (tmp_path / "site" / "index.html").read_text(encoding="utf-8")
    assert page.count('<tr class="holds">') == len(re.findall(r" ok\s*$", result.stdout, re.M)) >= 5
    assert '<math xmlns="http://www.w3.org/1998/Math/MathML" display="block">' in page
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', page)
    )
    prose = re.sub(r"<script.*?</script>", "", page, flags=re.S)
    assert not re.search(r"\$|\\[a-z]", prose), "some LaTeX was left unrendered"
    assert axis_labels
    assert not re.search(r"_|\beps\b", " ".join(axis_labels)), "an axis has a name from the code"


def test_a_false_claim_fails_the_run_and_only_our_page_is_replaced(command, tmp_path, monkeypatch):
    lesson = types.ModuleType("sums", "Sums")
    lesson.teach = lambda: [Claim("<b>2 + 2</b>", near(5), 4)]
    monkeypatch.setitem(lessons.LESSONS, "sums", lesson)
    page = tmp_path / "index.html"
    page.write_text("my home page")
    assert command("run", "sums", "--out", ".").exit_code == 2
    assert page.read_text() == "my home page"

    assert command("run", "sums", "--out", ".", "--force").exit_code == 1
    result = command("run", "sums", "--out", ".")
    assert result.exit_code == 1
    assert re.search(r"<b>2 \+ 2</b> +5 +4 +FAILED", result.stdout)
    assert f"1 of 1 claims failed:\n    {html.escape('<b>2 + 2</b>')}" in page.read_text("utf-8")


@pytest.mark.parametrize(
    ("expected", "value"),
    [
        (near(1, percent=5), 1.06),
        (near(NEVER, percent=5), 2999),
        (near([1, 1]), 1),
        (at_most(1), np.nan),
        (at_least(1), NEVER),
    ],
)
def test_claims_can_fail(expected, value):
    assert not Claim("", expected, value).holds
