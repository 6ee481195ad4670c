"""The lessons' page as its reader meets it: printed, dark, narrow, and with its controls."""

import io
import itertools
import json
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from matplotlib import colors

from jaxopt_lessons.lab import plots
from tests.browser.programs import find, free_port

pytestmark = pytest.mark.browser

LAYOUT_FAULTS = Path(__file__).with_name("layout.js").read_text("utf-8").partition("\n")[2]


def pixels(element):
    return np.asarray(PIL.Image.open(io.BytesIO(element.screenshot())).convert("RGB")) / 255


def letters(text):
    """A PDF keeps neither the spaces nor the ligatures of a text."""
    return re.sub(r"[^a-eg-hj-km-z0-9]", "", text.lower())


def move(explorer, *values):
    """Sets the sliders, and returns the line that describes the run."""
    for slider, value in zip(explorer.locator("input").all(), values, strict=True):
        slider.fill(str(json.loads(slider.get_attribute("data-values")).index(value)))
    return explorer.locator(".outcome").inner_text()


@pytest.mark.parametrize("paper", ["A4", "Letter"])
def test_print_keeps_figures_whole_and_headings_with_their_text(paper, visit, lessons_url):
    import pypdf

    page = visit(lessons_url, color_scheme="dark")
    page.locator(".race input").fill("0")
    headings = list(map(letters, page.locator("h2, h3").all_text_contents()))
    captions = list(map(letters, page.locator("figcaption").all_text_contents()))
    race_caption = letters(page.locator(".race figcaption").text_content())
    sheets = pypdf.PdfReader(io.BytesIO(page.pdf(format=paper))).pages

    for sheet in sheets:
        text, operations = letters(sheet.extract_text()), sheet.get_contents().operations
        assert not text.endswith(tuple(headings))
        pictures = sum(operator == b"Do" for _, operator in operations)
        while pictures:
            assert captions.pop(0) in text, "a caption is not on its picture's sheet"
            pictures -= 1
        if race_caption in text:
            assert sum(operator == b"l" for _, operator in operations) > 1500, "no paths"
            strokes = [np.array(rgb, float) for rgb, operator in operations if operator == b"RG"]
            adam = colors.to_rgb(plots.color("adam"))
            assert any(np.allclose(stroke, adam, atol=0.01) for stroke in strokes)
    assert not captions


def test_dark_mode_has_light_ink_on_dark_ground_in_text_and_plots(visit, lessons_url):
    page = visit(lessons_url, color_scheme="dark")
    for part in ("header", ".claims", "img.plot", ".stage"):
        brightness = pixels(page.locator(part).first).mean(axis=2)
        assert np.median(brightness) < 0.25, part
        assert np.mean(brightness > 0.7) > 0.002, part


def test_a_narrow_screen_shows_whole_equations_with_their_punctuation(visit, lessons_url):
    page = visit(lessons_url, 320)
    assert page.evaluate(LAYOUT_FAULTS) == []
    page.add_style_tag(content='math { font-family: "DejaVu Math TeX Gyre"; }')  # the widest
    for width in range(320, 420, 5):  # Each width breaks the lines in other places.
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(LAYOUT_FAULTS) == [], width


@pytest.mark.filterwarnings("ignore:::moz.*", "ignore:::marionette.*", "ignore::ResourceWarning")
def test_firefox_shows_whole_equations_too(lessons_url, tmp_path):
    from marionette_driver.marionette import Marionette

    # Firefox's window cannot be as narrow as a phone, but a frame in it can.
    (tmp_path / "phone.html").write_text(f'<iframe width="320" height="800" src="{lessons_url}">')
    program, log = find("firefox", "firefox-esr"), str(tmp_path / "firefox.log")
    firefox = Marionette(
        "127.0.0.1", free_port(), app="fxdesktop", bin=program, headless=True, gecko_log=log
    )
    try:
        firefox.start_session()
        firefox.navigate((tmp_path / "phone.html").as_uri())
        firefox.switch_to_frame(0)
        assert firefox.execute_script("return innerWidth") == 320
        assert firefox.execute_script(f"return ({LAYOUT_FAULTS})()") == []
        assert "settle" in firefox.find_element("css selector", ".outcome").text.lower()
    finally:
        firefox.quit(in_app=False)
        firefox.cleanup()


def test_every_explorer_has_settings_that_settle_and_the_texts_own_do(visit, lessons_url):
    page = visit(lessons_url)
    for stored in page.locator(".explorer script").all_text_contents():
        assert {line.startswith("Settles") for _, line in json.loads(stored)} == {True, False}
    assert move(page.locator("#rmsprop .explorer"), "0.05", "0.01").endswith("2,000 is 7.7e-6.")
    assert move(page.locator("#rmsprop .explorer"), "0.05", "0.01").startswith("Settles")
    assert move(page.locator("#schedules .explorer"), "0.1", "0.03").startswith("Settles")


@pytest.mark.parametrize("width", [320, 1280])
def test_the_end_dots_are_visible_or_the_run_is_said_to_have_left(width, visit, lessons_url):
    page = visit(lessons_url, width)
    cases = [("schedules", "0.1", "0"), ("momentum", "0.18", "0"), ("momentum", "0.3", "0.5")]
    for (lesson, *values), has_left in zip(cases, [False, False, True], strict=True):
        explorer = page.locator(f"#{lesson} .explorer")
        assert ("left the picture" in move(explorer, *values)) == has_left
        is_pink = np.abs(pixels(explorer.locator(".stage")) - colors.to_rgb("#e6007e")) < 0.1
        assert (is_pink.all(axis=2).sum() > 5) != has_left


def test_headings_are_links_and_the_contents_are_one_click_away(visit, lessons_url):
    page = visit(lessons_url)
    targets = [link.get_attribute("href") for link in page.locator("h2 a, h3 a").all()]
    assert len(set(targets)) == page.locator("h2, h3").count()
    assert all(page.locator(target).count() == 1 for target in targets)

    page.get_by_role("link", name="It cannot stop").click()
    shared = visit(page.url)
    assert 30 < shared.get_by_role("heading", name="It cannot stop").bounding_box()["y"] < 100
    back = shared.locator("#rmsprop").get_by_role("link", name="Contents")
    assert 0 <= back.bounding_box()["y"] < 30
    back.click()
    assert abs(shared.locator("nav").bounding_box()["y"]) < 30


def test_the_race_can_be_paused_and_stays_still_for_those_who_ask(visit, lessons_url):
    def positions(page):
        seen = []
        for _ in range(3):
            page.wait_for_timeout(600)
            seen.append(page.locator(".race .head").first.get_attribute("d"))
        return [before != after for before, after in itertools.pairwise(seen)]

    page = visit(lessons_url)
    assert any(positions(page))
    page.get_by_role("button", name="Pause").click()
    assert not any(positions(page))
    assert not any(positions(visit(lessons_url, reduced_motion="reduce")))
