"""What a lesson is made of: Markdown text, claims, pictures, explorers and races."""

import base64
import dataclasses
import io
from collections.abc import Iterable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxopt_lessons.lab import Run
from jaxopt_lessons.lab.plots import style
from jaxopt_lessons.lessons.claims import Claim

DPI = 170


@dataclasses.dataclass(frozen=True)
class Picture:
    """An image with its caption."""

    caption: str
    image: bytes
    format: str = "png"

    @property
    def data_url(self) -> str:
        return f"data:image/{self.format};base64,{base64.b64encode(self.image).decode()}"


@dataclasses.dataclass(frozen=True)
class Stage:
    """A picture of contours that the page draws paths on, in the picture's pixels.

    Attributes:
        background: The contours, and the caption.
        size: The picture's width and height.
        frame: The left, top, width and height of its axes.
        minima: Where to draw stars.
    """

    background: Picture
    size: tuple[int, int]
    frame: tuple[int, int, int, int]
    minima: list[list[float]]


@dataclasses.dataclass(frozen=True)
class Explorer:
    """A stage with sliders, and a run for every position of the sliders.

    Attributes:
        stage: What the runs are drawn on.
        color: The optimizer's colour.
        sliders: The label and the values of each slider.
        first: Where each slider starts.
        runs: The points of each path and a line about it, in row-major order of the sliders.
        results: The run for each tuple of the sliders' values, for claims.
    """

    stage: Stage
    color: str
    sliders: dict[str, list[str]]
    first: Sequence[int]
    runs: list[tuple[str, str]]
    results: dict[tuple[float, ...], Run]


@dataclasses.dataclass(frozen=True)
class Race:
    """A stage on which paths grow step by step. A path is a colour, dashes and points."""

    stage: Stage
    steps: int
    paths: list[tuple[str, bool, str]]


Part = str | Claim | Picture | Explorer | Race


def new_axes() -> Axes:
    """Axes that pyplot knows nothing of, so that lessons open no windows and leak no figures."""
    return Figure(style.FIGURE_SIZE, layout="constrained").subplots()


def picture(ax: Axes, caption: str, *, x: str | None = None, y: str | None = None) -> Picture:
    """Renders the figure that holds `ax`. `x` and `y` rename its axes, to the text's symbols."""
    ax.xaxis.label.set_text(x or ax.get_xlabel())
    ax.yaxis.label.set_text(y or ax.get_ylabel())
    image, figure = io.BytesIO(), ax.get_figure(root=True)
    assert figure is not None
    figure.savefig(image, format="png", dpi=DPI)
    return Picture(caption, image.getvalue())


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """A Markdown table."""
    header = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
