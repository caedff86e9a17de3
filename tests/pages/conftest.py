import shutil

import pytest

from support.waiting import DEFAULT_TIMEOUT


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    programs = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (chromium := next(filter(None, programs), None)):
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=DEFAULT_TIMEOUT * 1000)
    with sync_playwright() as playwright:
        # The browser's own services, such as updates, must not reach outside either.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[only_loopback])
