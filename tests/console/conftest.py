import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.server import TIMEOUT


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * TIMEOUT / 2)
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a console. No page may throw, break its policy, or ask another origin for anything."""
    contexts, faults = [], []

    def visit(url, path="/console", **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(1000 * TIMEOUT / 2)
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(f"{url}/") or faults.append(request.url))
        # Chromium reports each error status in this way; the tests look at those on the page.
        page.on("console", lambda line: line.text.startswith("Failed to load resource") or faults.append(line.text))
        page.goto(url + path)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults
