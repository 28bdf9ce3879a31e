import shutil

import pytest
from playwright.sync_api import sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("There is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a view or some HTML. Any console error or further request fails the test."""
    context = browser.new_context(viewport={"width": 1000, "height": 1000}, offline=True)
    file, faults = tmp_path / "page.html", []

    def open_page(content):
        if isinstance(content, str):
            file.write_text(content, "utf-8")
        else:
            content.save(file)
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: sent.url != file.as_uri() and faults.append(sent.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    context.close()
    assert faults == []
