"""The page's connection in a real browser, on tiny models: reloads, network failures, restarts and proxies."""

import re

import pytest
from chromium import (
    click_button,
    download_file,
    enter_text,
    expand_section,
    find_free_port,
    open_page,
    open_tab,
    run_server,
)
from https_proxy import run_https_proxy
from PIL import Image
from playwright.sync_api import expect

from foolscope.data.samples import SAMPLE_DIRECTORY

expect.set_options(timeout=60_000)
ENDLESS_STEPS = 100_000


@pytest.fixture
def create_page(browser, url):
    """Opens pages on the Any target tab, and fails the test on any script error or outside request."""
    pages = []
    problems = []

    def record_outside_request(request):
        if not request.url.startswith((url, "data:", "blob:", "about:")):
            problems.append(request.url)

    def create():
        page = open_page(browser, url)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", record_outside_request)
        pages.append(page)
        open_tab(page, "Any target")
        return page

    yield create
    for page in pages:
        page.close()
    assert not problems


@pytest.fixture
def page(create_page):
    return create_page()


def set_steps(page, step_count):
    expand_section(page, "Settings")
    enter_text(page, "Steps", step_count)


def start_endless_run(page):
    set_steps(page, ENDLESS_STEPS)
    click_button(page, "Run")


def get_status(page):
    return page.locator(".status")


def stop_run(page):
    click_button(page, "Stop")
    expect(get_status(page)).to_contain_text("Stopped")


def sign_in(page, password):
    page.get_by_label("username").fill("anyone")
    page.get_by_label("password").fill(password)
    page.get_by_role("button", name="Login").click()


def test_a_run_starts_through_the_queue_and_survives_a_reload_back_and_a_network_cut(page):
    with page.expect_request(lambda request: "x-foolscope-session" in request.headers) as started:
        start_endless_run(page)
    assert "/gradio_api/queue/join" in started.value.url
    endpoints = page.evaluate("gradio_config.dependencies.map(({ api_name }) => api_name)")
    assert endpoints[started.value.post_data_json["fn_index"]] == "craft_target"
    expect(get_status(page)).to_contain_text("left")
    page.reload()
    expect(get_status(page)).to_contain_text("left")
    page.goto("about:blank")
    page.go_back()
    expect(get_status(page)).to_contain_text("left")
    page.context.set_offline(True)
    expect(page.locator("#local")).to_contain_text("is lost")
    page.context.set_offline(False)
    expect(page.locator("#local")).to_be_hidden()
    expect(get_status(page)).not_to_have_text(get_status(page).inner_text(), use_inner_text=True)
    stop_run(page)
    expect(page.locator(".heading").first).to_contain_text("Your run")


def test_a_waiting_visitor_sees_their_position_and_keeps_it_through_a_reload(create_page):
    first, second, third = create_page(), create_page(), create_page()
    start_endless_run(first)
    expect(get_status(first)).to_contain_text("left")
    for page, position in ((second, "1 job ahead"), (third, "2 jobs ahead")):
        click_button(page, "Run")
        expect(get_status(page)).to_contain_text(position)
    second.reload()
    expect(get_status(second)).to_contain_text("1 job ahead")
    stop_run(second)
    expect(get_status(third)).to_contain_text("1 job ahead")
    stop_run(first)
    expect(get_status(third)).to_contain_text("Done")


def test_a_double_click_starts_one_run_and_shows_no_notice(page):
    set_steps(page, ENDLESS_STEPS)
    page.get_by_role("button", name="Run", exact=True).dblclick()
    expect(get_status(page)).to_contain_text("left")
    expect(page.locator(".notice")).to_have_count(0)
    stop_run(page)


def test_the_focus_survives_a_run_and_arrow_keys_move_between_tabs(page):
    run_button = page.get_by_role("button", name="Run", exact=True)
    run_button.press("Enter")
    expect(get_status(page)).to_contain_text("Done")
    expect(run_button).to_be_focused()
    page.get_by_role("tab", name="Any target").press("ArrowRight")
    expect(page.locator("#app")).to_have_attribute("data-tab", "camera")
    expect(page.get_by_role("tab", name="Camera")).to_be_focused()


def test_run_waits_for_a_slow_upload(page):
    held_routes = []
    page.route("**/upload", lambda route: held_routes.append(route))
    page.locator("#source-picker input[type=file]").set_input_files(SAMPLE_DIRECTORY / "pig.png")
    expect(page.locator("#local")).to_contain_text("Uploading pig.png")
    expect(page.locator("#app")).to_have_attribute("data-pending", "")
    click_button(page, "Run")
    page.wait_for_timeout(500)
    expect(page.locator("#app")).to_have_attribute("data-busy", "false")
    held_routes[0].continue_()
    expect(get_status(page)).to_contain_text("Done")
    expect(page.locator("#app[data-pending]")).to_have_count(0)


def test_a_slow_download_does_not_block_other_controls(page, tmp_path):
    held_routes = []
    page.route("**/queue/join*", lambda route: held_routes.append(route))
    page.get_by_role("button", name="Download PNG").click()
    expect(page.locator("#local")).to_contain_text("Preparing the file")
    open_tab(page, "Stress test")
    with page.expect_download() as download:
        for route in held_routes:
            route.continue_()
    assert download.value.suggested_filename.endswith(".png")
    assert download.value.url.startswith("http")
    expect(page.locator("#local")).to_be_hidden()


def test_changing_the_cameras_attack_clears_its_frames(page):
    open_tab(page, "Camera")
    click_button(page, "Moving sample")
    expect(page.locator("#feed-status")).to_contain_text("frames a second")
    expect(page.locator("#frames img:visible")).to_have_count(2)
    click_button(page, "Stop")
    page.get_by_label("The generator").check()
    expect(page.locator("#frames img:visible")).to_have_count(0)
    expect(page.locator("#frames b")).to_have_text(["", ""])


def test_the_page_works_when_session_storage_throws(browser, url):
    page = browser.new_page()
    page.add_init_script("Object.defineProperty(window, 'sessionStorage', { get() { throw new Error('denied'); } })")
    page.goto(url)
    open_tab(page, "Any target")
    click_button(page, "Run")
    expect(get_status(page)).to_contain_text("Done")
    page.close()


def test_use_via_api_lists_only_the_documented_endpoints(browser, url):
    page = browser.new_page()
    page.goto(url)
    page.get_by_text("Use via API").click()
    expect(page.locator(".api-docs")).to_contain_text("/craft_target")
    listed = set(re.findall(r'api_name="(/\w+)"', page.locator(".api-docs").inner_text()))
    assert listed == {"/classify", "/craft_universal", "/craft_target", "/ask", "/audit"}
    expect(page.locator(".api-docs")).to_contain_text("source=handle_file(")
    expect(page.locator(".api-docs")).to_contain_text("The classifier to attack")
    page.close()


def test_behind_an_https_proxy_with_a_prefix_and_a_password_through_a_restart(browser, tmp_path):
    port = find_free_port()
    options = ("--root-path", "/talks/demo", "--password", "secret")
    page = browser.new_page(ignore_https_errors=True)
    page.set_default_timeout(90_000)
    request_urls = []
    page.on("request", lambda request: request_urls.append(request.url))
    with run_https_proxy(port, "/talks/demo", tmp_path) as proxy:
        with run_server(*options, port=port, tiny=True):
            page.goto(proxy.url)
            sign_in(page, "secret")
            open_tab(page, "Any target")
            page.locator("#source-picker input[type=file]").set_input_files(SAMPLE_DIRECTORY / "pig.png")
            click_button(page, "Run")
            expect(get_status(page)).to_contain_text("Done")
            button = page.get_by_role("button", name="Download PNG")
            assert Image.open(download_file(page, button, tmp_path / "adversarial.png")).size == (224, 224)
        expect(page.locator("#local")).to_contain_text("connection to the server is lost")
        with run_server(*options, port=port, tiny=True):
            sign_in(page, "secret")
            expect(page.get_by_role("alert")).to_contain_text("restarted")
            page.locator("[data-do=seen]").click()
            expect(page.locator(".heading .chip").first).to_have_text("Stored example")
    page.close()
    assert [url for url in request_urls if url.startswith("http") and not url.startswith(proxy.url)] == []
