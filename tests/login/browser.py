"""A person at oidc-provider's pages, in Chromium: browser.py NAME URL [DEVICE_CODE].

It prints what the last page says.
"""

import shutil
import sys
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright


def log_in(page, name, url, device_code=None):
    ours = (urlsplit(url).hostname, "127.0.0.1")
    # The provider's pages name a web font.
    page.route(lambda address: urlsplit(address).hostname not in ours, lambda route: route.abort())
    page.goto(url)
    if device_code:
        page.fill("[name=user_code]", device_code)
        page.click("button[type=submit]")
        page.wait_for_selector("text=Confirm Device")
        page.click("button[autofocus]")
    page.fill("[name=login]", name)
    page.fill("[name=password]", "any")
    page.click("button[type=submit]")
    page.wait_for_selector("text=Authorize")
    page.click("button[type=submit]")
    page.wait_for_selector("text=/Sign-in Success|return to the terminal/")
    return page.inner_text("body")


if __name__ == "__main__":
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page(ignore_https_errors=True)  # The provider's CA is the test's own.
        page.set_default_timeout(120_000)
        print(log_in(page, *sys.argv[1:]))
