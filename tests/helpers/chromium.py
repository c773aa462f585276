"""A real server and a real Chromium, for tests, screenshots and benchmarks."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
CERTIFICATE_FLAGS = ["--ignore-certificate-errors"]  # downloads ignore a context's `ignore_https_errors`
FAKE_CAMERA_FLAGS = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
TABS = {"Universal": "universal", "Any target": "target", "Camera": "camera", "Stress test": "stress", "How": "how"}
STARTUP_TIMEOUT_SECONDS = 180


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def run_server(*options, port=None, tiny=False, **environment):
    """Run `foolscope serve` with `options`, on tiny models if `tiny`. Yields its URL and its process."""
    port = port or find_free_port()
    program = [str(Path(__file__).with_name("tiny_server.py"))] if tiny else ["-m", "foolscope"]
    command = [sys.executable, *program, "serve", "--port", str(port), *options]
    process = subprocess.Popen(command, env=os.environ | environment)
    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not is_port_open(port):
            assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}/", process
    finally:
        process.kill()
        process.wait()


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=OFFLINE_FLAGS + CERTIFICATE_FLAGS + FAKE_CAMERA_FLAGS
        )


def open_page(browser, url, width=1440, height=900, theme="light"):
    page = browser.new_page(viewport={"width": width, "height": height}, color_scheme=theme)
    page.set_default_timeout(90_000)
    page.goto(url)
    page.locator(".equation").wait_for()
    return page


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()
    page.locator(f"#app[data-tab={TABS[name]}]").wait_for()


def expand_section(page, title):
    summary = page.locator("details:not([open]) > summary", has_text=title)
    if summary.count():
        summary.click()


def enter_text(page, label, text):
    page.get_by_label(label, exact=True).fill(str(text))
    page.get_by_label(label, exact=True).press("Enter")


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def download_file(page, button, path):
    with page.expect_download() as download:
        button.click()
    download.value.save_as(path)
    return path
