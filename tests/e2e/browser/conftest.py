import pytest
from playwright.sync_api import expect, sync_playwright
from support.harness import PROGRAMS
from support.tab import PATIENCE_MS, Tab, bare_page, launch_chromium

expect.set_options(timeout=PATIENCE_MS)


# Playwright's event loop runs for as long as this lives, so it ends with the folder and not with the session.
@pytest.fixture(scope="package")
def playwright():
    with sync_playwright() as started:
        yield started


@pytest.fixture(scope="package")
def browser(playwright):
    chromium = launch_chromium(playwright)
    yield chromium
    chromium.close()


@pytest.fixture
def context(browser):
    """One browser window. Any uncaught error in one of its pages fails the test."""
    window = browser.new_context(viewport={"width": 1280, "height": 720})
    window.set_default_timeout(PATIENCE_MS)
    errors = []
    window.on("weberror", lambda event: errors.append(event.error.stack or event.error.message))
    yield window
    window.close()
    assert not errors


@pytest.fixture
def open_tab(context):
    """Open the tab on a `bare_page`, or with `hosted` inside the whole of TensorBoard's application."""
    return lambda board, hosted=False: Tab(context.new_page() if hosted else bare_page(context), board.url)


@pytest.fixture
def tab(open_tab, board):
    return open_tab(board)


@pytest.fixture
def paused_tab(board, launch, open_tab):
    """Run a program of `programs/plain` under the debugger, and return the tab once it has first paused."""

    def start(program, *arguments):
        launch(board, PROGRAMS / "plain" / program, *arguments)
        tab = open_tab(board)
        tab.wait_until_paused()
        return tab

    return start
