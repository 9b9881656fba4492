"""Starts Chromium: the system's, or else the one that Playwright installs."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextlib.contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, NAMES)), None)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-lcd-text"]
        with playwright.chromium.launch(executable_path=path, args=flags) as browser:
            yield browser
