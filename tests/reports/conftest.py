"""One Chromium for all the tests of pages."""

import shutil

import pytest


@pytest.fixture(scope="package")
def browser():
    """Closed after this package, since Playwright occupies the thread's event loop while it runs."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (executable := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=executable)
        yield chromium
        chromium.close()


@pytest.fixture
def viewport_width():
    """Tests of layout parametrise this."""
    return 1366


@pytest.fixture
def visit(browser, viewport_width):
    """Return a function that opens a file in a new tab. A script error, a dialog or a request fails the test."""
    context, errors = browser.new_context(offline=True, viewport={"width": viewport_width, "height": 768}), []
    context.set_default_timeout(20_000)

    def open_file(path):
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_file
    context.close()
    assert errors == []
