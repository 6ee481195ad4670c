"""The playground, served by marimo and worked with mouse and keys."""

import contextlib
import math
import os
import re
import socket
import subprocess
import sys
import time

import pytest

from tests.browser.programs import free_port

pytestmark = pytest.mark.browser

PATIENCE_SECONDS = 60


@pytest.fixture(scope="module")
def playground_url(pytestconfig):
    port, script = free_port(), pytestconfig.rootpath / "examples" / "playground.py"
    command = [sys.executable, "-m", "marimo", "run", script, "--headless", "--host", "127.0.0.1"]
    environment = os.environ | {"MARIMO_SERVER_SKIP_UPDATE_CHECK": "1"}
    with subprocess.Popen([*command, "--port", str(port)], env=environment) as server:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def page(visit, playground_url):
    opened = visit(playground_url)
    opened.set_default_timeout(1000 * PATIENCE_SECONDS)
    opened.get_by_text("under the threshold, 0.0001").wait_for()
    return opened


def rows(page):
    cells = [row.locator("td").all_inner_texts() for row in page.locator("tbody tr").all()]
    return {name: rest for name, *rest in cells}


def press(page, slider, key, shown):
    """Presses a key on the nth slider, and waits until the page shows the result."""
    page.get_by_role("slider").nth(slider).press(key)
    page.get_by_text(shown).first.wait_for()
    page.wait_for_timeout(100)


def test_it_opens_with_numbers_in_which_momentum_beats_descent(page):
    table = rows(page)
    # Along the floor, descent at 0.016 has a loss of 8·0.984²ᵏ.
    assert int(table["descent"][0]) == math.ceil(math.log(1e-4 / 8) / (2 * math.log(0.984)))
    assert float(table["descent"][1]) == pytest.approx(8 * 0.984**400, rel=0.01)
    assert 3 * int(table["momentum"][0]) < int(table["descent"][0])


def test_a_slider_can_be_dragged_while_the_page_redraws(page):
    thumb = page.get_by_role("slider").nth(3)
    box = thumb.bounding_box()
    thumb.hover()
    page.mouse.down()
    for distance in (20, 40, 200):
        page.mouse.move(box["x"] + distance, box["y"])
        page.wait_for_timeout(500)
    page.mouse.up()
    page.get_by_text("rate η = 10").wait_for()


def test_a_blow_up_is_named_however_few_steps_are_drawn(page):
    press(page, 0, "Home", "loss at step 5")
    for rate in ("0.02", "0.025"):  # The steepest curvature is 100, so the limit is 0.02.
        press(page, 3, "ArrowRight", re.compile(rf"rate η = {rate}$"))
    page.get_by_role("cell", name="diverged").wait_for()
    assert rows(page)["descent"][0] == "diverged"


def test_a_small_rate_fits_its_label_and_an_optimizer_keeps_its_place(page):
    height = page.get_by_text("rate η = 0.016").bounding_box()["height"]
    press(page, 3, "Home", "rate η = 0.0001")
    press(page, 3, "ArrowRight", "rate η = 0.00013")
    assert page.get_by_text("rate η = 0.00013").bounding_box()["height"] == height

    order = list(rows(page))
    page.locator("marimo-multiselect").get_by_text("descent").click()
    for state in ("detached", "attached"):
        page.get_by_role("option", name="descent").last.click()
        page.get_by_role("cell", name="descent").wait_for(state=state)
    assert list(rows(page)) == order
