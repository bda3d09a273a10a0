"""Headless Chromium, which talks only to the page's own server."""

import contextlib
import os
import shutil

from playwright.sync_api import sync_playwright

QUIET = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def chromium():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "install Chromium (on Debian: apt-get install chromium), or name it in $CHROMIUM"
    with sync_playwright() as playwright:
        # It will not start as root with its sandbox.
        browser = playwright.chromium.launch(executable_path=program, args=QUIET, chromium_sandbox=os.geteuid() != 0)
        with contextlib.closing(browser):
            yield browser
