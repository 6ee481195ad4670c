"""Lessons as one self-contained web page."""

import inspect
import itertools
import re
from collections.abc import Mapping, Sequence

import jax
import jinja2
import latex2mathml.converter
import markdown_it
from mdit_py_plugins.anchors import anchors_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin

from jaxopt_lessons import lessons
from jaxopt_lessons.lessons import parts
from jaxopt_lessons.lessons.claims import Claim

# Marks a page as ours, and so as safe to replace.
SIGNATURE = '<meta name="generator" content="jaxopt-lessons">'

_KINDS = {str: "text", Claim: "claims"}
_INLINE_MATH = re.compile(r'\(?<span class="math inline">.*?</span>[.,:;?)]*')


def render(taught: Mapping[str, Sequence[parts.Part]]) -> str:
    """The page for some lessons' parts. Equations are MathML and images are inline."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxopt_lessons.lessons", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["markdown"] = _html
    sections = [
        {"name": name, "title": lessons.title(name), "groups": _groups(lesson)}
        for name, lesson in taught.items()
    ]
    claims = [part for lesson in taught.values() for part in lesson if isinstance(part, Claim)]
    return environment.get_template("index.html").render(
        signature=SIGNATURE,
        sections=sections,
        claims=claims,
        failed=[claim for claim in claims if not claim.holds],
        machine=f"{jax.default_backend().upper()} with JAX {jax.__version__}",
    )


def _groups(lesson: Sequence[parts.Part]) -> list[tuple[str, list[parts.Part]]]:
    """Neighbouring claims share a table, and neighbouring figures share a row."""
    runs = itertools.groupby(lesson, lambda part: _KINDS.get(type(part), "figures"))
    return [(kind, list(group)) for kind, group in runs]


def _html(text: str, lesson: str) -> str:
    """Markdown as HTML. Each heading links to itself, under a name that begins with `lesson`."""

    def slug(heading: str) -> str:
        return "-".join([lesson, *re.findall(r"[a-z0-9]+", heading.lower())])

    markdown = markdown_it.MarkdownIt("js-default").use(dollarmath_plugin, renderer=_mathml)
    html = markdown.use(anchors_plugin, max_level=3, slug_func=slug).render(inspect.cleandoc(text))
    html = re.sub(r'<h3 id="(.*?)">(.*?)</h3>', r'<h3 id="\1"><a href="#\1">\2</a></h3>', html)
    # A browser would break the line between a formula and its full stop.
    return _INLINE_MATH.sub(r'<span class="unbroken">\g<0></span>', html)


def _mathml(latex: str, options: Mapping[str, bool]) -> str:
    if not options["display_mode"]:
        return latex2mathml.converter.convert(latex)
    # MathML never wraps, so what stands side by side is converted piece by piece.
    pieces = latex.split(r"\qquad")
    return "".join(latex2mathml.converter.convert(piece, display="block") for piece in pieces)
