import os
import shutil

import pytest
from browser_helpers import open_page
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def browser(playwright):
    names = "chromium", "chromium-browser", "google-chrome"
    executable = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if executable is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not on PATH, or in CHROMIUM")
    with playwright.chromium.launch(executable_path=executable) as browser:
        yield browser


@pytest.fixture
def anonymous_page(browser):
    """A page that is not signed in."""
    with open_page(browser) as page:
        yield page


@pytest.fixture
def page(anonymous_page, client):
    anonymous_page.goto(client.dashboard_link())
    expect(anonymous_page.get_by_role("heading", name="Jobs", exact=True)).to_be_visible()
    return anonymous_page
