"""Run these with `pytest -m browser`. Drivers are imported late, since few installs have them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.browser.programs import find


@pytest.fixture(scope="session")
def lessons_url(tmp_path_factory):
    """The page of all lessons. LESSONS_PAGE may name one that is already written."""
    if written := os.environ.get("LESSONS_PAGE"):
        return Path(written).resolve().as_uri()
    folder = tmp_path_factory.mktemp("lessons")
    subprocess.run([sys.executable, "-m", "jaxopt_lessons", "run", "--out", folder], check=True)
    return (folder / "index.html").as_uri()


@pytest.fixture(scope="session")
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        program = find("chromium", "chromium-browser", "google-chrome")
        with playwright.chromium.launch(executable_path=program) as browser:
            yield browser


@pytest.fixture
def visit(chromium):
    """Opens an address in a new window. An error in any of its scripts fails the test."""
    pages, errors = [], []

    def open_page(url, width=1280, **options):
        page = chromium.new_page(viewport={"width": width, "height": 900}, **options)
        pages.append(page)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not errors
