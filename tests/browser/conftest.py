import os

import pytest
from chromium import CHROMIUM, launch_chromium, run_server


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with launch_chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def url(browser):
    with run_server(tiny=True) as (server_url, _):
        yield server_url
