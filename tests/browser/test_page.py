"""Each tab in a real browser, used without waiting between actions. On tiny models, except for the last two tests."""

import socket
import subprocess
import sys
import zipfile

import pytest
from chromium import (
    click_button,
    download_file,
    enter_text,
    expand_section,
    open_page,
    open_tab,
    run_server,
)
from PIL import Image
from playwright.sync_api import expect

from foolscope import load_classifier, load_photo, open_run
from foolscope.data.samples import SAMPLE_DIRECTORY
from foolscope.utils.paths import ASSETS

expect.set_options(timeout=60_000)

EPS_LABEL = "Strength ε, out of 255"
ENDLESS_STEPS = 100_000
PROJECTOR = (1280, 720)
PHONE = (390, 800)
GET_MIN_FONT_SIZE = """() => Math.min(...[...document.querySelectorAll("#app *")]
  .filter((e) => e.checkVisibility() && [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim()))
  .map((e) => parseFloat(getComputedStyle(e).fontSize)))"""
GET_MAX_OVERFLOW = """() => Math.max(...[document.documentElement, ...document.querySelectorAll("main .panel")]
  .flatMap((e) => [e.scrollHeight - e.clientHeight, e.scrollWidth - e.clientWidth]))"""
LIST_BROKEN_WORDS = r"""() => [...document.querySelectorAll("main :is(.bars span, figcaption, .gallery *, q)")]
  .flatMap((e) => [...e.childNodes]).filter((node) => node.nodeType === 3)
  .flatMap((node) => [...node.data.matchAll(/[A-Za-z]+/g)].filter((word) => {
    const range = new Range();
    range.setStart(node, word.index);
    range.setEnd(node, word.index + word[0].length);
    return range.getClientRects().length > 1;
  }).map((word) => word[0]))"""
GET_FADE_READOUT = """() => [...document.querySelectorAll(".readout > div")]
  .filter((e) => e.checkVisibility({ opacityProperty: true })).map((e) => e.querySelector("p").innerText)"""


@pytest.fixture
def create_page(browser):
    """Opens pages, and fails the test on any script error."""
    pages = []
    errors = []

    def create(server_url, size=PROJECTOR):
        page = open_page(browser, server_url, *size)
        page.on("pageerror", lambda error: errors.append(error))
        pages.append(page)
        return page

    yield create
    for page in pages:
        page.close()
    assert not errors


@pytest.fixture
def page(create_page, url):
    return create_page(url)


def wait_until_idle(page):
    page.locator("#app[data-busy=false]:not([data-pending])").wait_for()


def open_section(page, name):
    page.locator(f"#section-{name}").click()
    expect(page.locator(f"#section-{name}")).to_have_attribute("aria-pressed", "true")
    wait_until_idle(page)


def list_section_names(page):
    return page.locator(".sections button").evaluate_all("buttons => buttons.map((button) => button.value)")


def export_file(page, title, suffix, path):
    expand_section(page, "Export")
    return download_file(page, page.get_by_role("group", name=title, exact=True).get_by_text(suffix, exact=True), path)


@pytest.mark.parametrize("tab", ["Universal", "Any target", "Camera", "Stress test", "How"])
def test_each_tab_opens_without_scrolling_at_720p_with_at_most_one_primary_button(page, tab):
    open_tab(page, tab)
    wait_until_idle(page)
    assert page.evaluate(GET_MAX_OVERFLOW) <= 1
    expect(page.locator("#app h2")).to_have_count(1)
    expect(page.locator("#app .primary")).to_have_count(0 if tab == "How" else 1)
    expect(page.get_by_label("Seed")).to_be_hidden()
    expect(page.locator("#app img:not([alt])")).to_have_count(0)


def test_arrow_keys_move_between_tabs_and_between_sections(page):
    page.get_by_role("tab", name="Universal").focus()
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("tab", name="Any target")).to_have_attribute("aria-selected", "true")
    expect(page.get_by_role("tab", name="Any target")).to_be_focused()
    page.locator("#section-equation").focus()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#section-models")).to_have_attribute("aria-pressed", "true")


def test_universal_tab(page, tmp_path):
    page.get_by_label("IntriUAP+ (ours)").check()
    page.locator("#source-picker input").set_input_files(ASSETS / "photos/bison.jpg")
    expand_section(page, "Settings")
    enter_text(page, "Steps", ENDLESS_STEPS)
    page.get_by_role("button", name="Craft").dblclick()
    expect(page.locator(".status")).to_contain_text("left")
    expect(page.locator(".heading")).not_to_contain_text("stopped")
    expect(page.get_by_label("Victim")).to_be_disabled()
    click_button(page, "Stop")
    expect(page.locator(".heading")).to_contain_text("stopped early")
    saved = export_file(page, "Run", "ZIP", tmp_path / "run.zip")
    record = open_run(saved).record
    assert record.interview and len(record.gallery) == 20

    enter_text(page, EPS_LABEL, 50)
    expect(page.get_by_role("alert")).to_contain_text("from 0 to 32")
    expect(page.get_by_label(EPS_LABEL, exact=True)).to_have_value("10")
    page.locator("#section-gallery").click()
    page.get_by_label(f"{EPS_LABEL}, slider").press("Home")
    expect(page.locator(".heading")).to_contain_text("0 of 20 fooled")
    expect(page.get_by_label(f"{EPS_LABEL}, slider")).to_be_focused()

    expand_section(page, "Open and compare")
    page.get_by_label("Your run ZIP").set_input_files(saved)
    expect(page.locator(".heading")).to_contain_text("Opened from a file")
    expect(page.locator(".adversarial .bars")).to_contain_text(record.top("adversarial")[0].label)
    expect(page.locator(".source .bars")).to_contain_text("bison")


def test_any_target_tab(page, tmp_path):
    open_tab(page, "Any target")
    page.get_by_label("Or name the target").fill("cat")
    click_button(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("“cat” is not one of")
    expect(page.locator("#target-picker img")).to_have_count(0)
    click_button(page, "Persian cat")
    expect(page.get_by_label("Or name the target")).to_have_value("Persian cat")

    page.locator("#source-picker input").set_input_files(SAMPLE_DIRECTORY / "bee.png")
    page.locator("#target-picker select").select_option("crab")
    expect(page.locator("#target-picker")).to_contain_text("sees “crab”")
    page.get_by_label("Method").select_option("pgd")
    click_button(page, "Run")
    expect(page.locator(".heading .chip")).to_have_text("Your run")
    click_button(page, "BLIP-VQA")
    expect(page.locator(".verdict.sentence")).to_contain_text("BLIP-VQA, transfer")
    expect(page.locator(".source q")).to_have_text("A bee.")

    page.locator("#section-judge").click()
    enter_text(page, "Your own question", "What <b>animal</b> is this?")
    expect(page.locator(".verdict.text")).to_contain_text("What <b>animal</b> is this? A bee.", use_inner_text=True)

    page.locator("#section-heatmaps").click()
    open_section(page, "fade")
    page.get_by_label("Fade the change in").fill("0")
    assert page.evaluate(GET_FADE_READOUT) == ["At 0% of the change: bee"]
    expect(page.locator(".fade .overlay")).to_have_css("opacity", "0")

    page.locator("#section-defence").click()
    for _ in range(3):
        page.get_by_label("Strength of the defence").press("ArrowRight")
    expect(page.locator(".defence .controls")).to_contain_text("JPEG 20")
    page.get_by_role("button", name="Attack through this defence").dblclick()
    expect(page.locator(".defence figcaption").last).to_have_text("Attack through JPEG 20")
    expect(page.locator(".defence .bars")).to_have_count(3)
    expect(page.get_by_role("alert")).to_have_count(0)

    handout = export_file(page, "Handout", "HTML", tmp_path / "handout.html")
    assert "JPEG 20" in handout.read_text("utf-8")


def test_a_copy_is_labelled_through_the_documented_endpoints(page, tmp_path):
    open_tab(page, "Any target")
    page.get_by_label("Method").select_option("pgd")
    click_button(page, "Run")
    expect(page.locator(".heading .chip")).to_have_text("Your run")
    open_section(page, "copy")
    file_input = page.locator(".copy input[type=file]")
    label = page.locator("[data-endpoint='/classify']")
    answer = page.locator("[data-endpoint='/ask']").first

    file_input.set_input_files(download_file(page, page.get_by_text("Download PNG"), tmp_path / "adversarial.png"))
    expected_label, expected_probability = page.locator(".label .adversarial .bars span").all_inner_texts()
    expect(label).to_have_text(f"{expected_label} {expected_probability}")
    expected_color = page.locator(".label .adversarial .bars li").evaluate("item => getComputedStyle(item).color")
    expect(label.locator("b")).to_have_css("color", expected_color)
    expect(answer.locator("b")).to_have_text(page.locator(".answer .adversarial > b").first.inner_text())

    (tmp_path / "<b>.png").write_text("not an image")
    file_input.set_input_files(tmp_path / "<b>.png")
    expect(label).to_contain_text("<b>.png")
    file_input.set_input_files(SAMPLE_DIRECTORY / "crab.png")
    file_input.set_input_files(SAMPLE_DIRECTORY / "bee.png")
    open_section(page, "equation")
    open_section(page, "copy")
    expect(label.locator("b")).to_have_text("bee")
    expect(page.locator("#copy img")).to_be_visible()

    page.get_by_label("Method").select_option("fgsm")
    click_button(page, "Run")
    expect(page.locator(".heading")).to_contain_text("FGSM")
    open_section(page, "copy")
    expect(page.locator("#copy img")).to_be_hidden()
    expect(label).to_have_text("")


def test_camera_tab(page):
    open_tab(page, "Camera")
    page.evaluate("() => { navigator.mediaDevices.getUserMedia = () => Promise.reject(); }")
    click_button(page, "Start the camera")
    expect(page.locator("#feed-status")).to_contain_text("There is no camera")
    click_button(page, "Moving sample")
    expect(page.locator("#frames b").last).to_contain_text("%")
    click_button(page, "Freeze into a run")
    expect(page.get_by_role("button", name="Download PNG, 224×224")).to_be_visible()
    expect(page.locator(".adversarial q")).to_contain_text("A ")


def test_stress_test_tab(page, tmp_path):
    open_tab(page, "Stress test")
    (tmp_path / "empty.png").touch()
    upload = page.locator(".photo-set input")
    upload.set_input_files([SAMPLE_DIRECTORY / "pig.png", tmp_path / "empty.png"])
    upload.set_input_files([SAMPLE_DIRECTORY / "bee.png"])
    expand_section(page, "Settings")
    page.get_by_label("JPEG 50").check()
    click_button(page, "Test")
    expect(page.locator(".heading")).to_contain_text("your photos · 1 file skipped")
    expect(page.locator(".photo-set")).to_contain_text("Skipped empty.png: the file is empty")
    open_section(page, "table")
    expect(page.locator("tr", has_text="of 2 fooled")).to_have_count(12)
    plots = export_file(page, "Plots", "SVG", tmp_path / "plots.zip")
    assert zipfile.ZipFile(plots).namelist() == ["transfer.svg", "defences.svg"]


def test_how_it_works_tab(page, tmp_path):
    open_tab(page, "How")
    for name in ("gaker", "vlm", "intriuap_plus"):
        page.locator(f"#section-{name}").click()
    expect(page.locator(".how h2")).to_contain_text("IntriUAP+")
    figure = download_file(page, page.get_by_role("button", name="PNG"), tmp_path / "figure.png")
    assert Image.open(figure).size == (1920, 1080)


@pytest.mark.parametrize(("key", "tab"), [("1", "universal"), ("2", "target"), ("4", "stress"), ("5", "how")])
def test_every_slide_fits_720p_in_large_type(create_page, url, key, tab):
    page = create_page(url + "?present")
    page.locator(".bar").wait_for()
    page.keyboard.press(key)
    page.locator(f"#app[data-tab={tab}]").wait_for()
    counter = page.locator(".bar > span").first
    slide_count = int(counter.inner_text().partition("/")[2])
    for number in range(1, slide_count + 1):
        expect(counter).to_have_text(f"{number}/{slide_count}")
        wait_until_idle(page)
        assert page.evaluate(GET_MIN_FONT_SIZE) >= 20, number
        assert page.evaluate(GET_MAX_OVERFLOW) <= 1, number
        page.keyboard.press("PageDown")
    page.keyboard.press("Escape")
    expect(page.get_by_role("tab", name="Camera")).to_be_visible()


@pytest.mark.parametrize("tab", ["Universal", "Any target"])
def test_on_a_phone_no_section_is_too_wide_or_breaks_a_word(create_page, url, tab):
    page = create_page(url, PHONE)
    open_tab(page, tab)
    for name in list_section_names(page):
        open_section(page, name)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE[0], name
        assert page.evaluate(LIST_BROKEN_WORDS) == [], name


def test_on_a_phone_the_button_and_the_forming_picture_are_both_in_view(create_page, url):
    page = create_page(url, PHONE)
    expand_section(page, "Settings")
    enter_text(page, "Steps", ENDLESS_STEPS)
    click_button(page, "Craft")
    expect(page.locator(".heading .chip")).to_have_text("Live")
    expect(page.locator(".adversarial .frame")).to_be_in_viewport(ratio=0.9)
    expect(page.get_by_role("button", name="Stop")).to_be_in_viewport()
    click_button(page, "Stop")
    expect(page.locator(".status")).to_contain_text("Stopped")


def test_without_any_model_the_stored_examples_open_and_export(create_page, tmp_path):
    with run_server(HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1") as (server_url, _):
        page = create_page(server_url)
        for tab in ("Any target", "Stress test", "Universal"):
            open_tab(page, tab)
            expect(page.locator(".heading .chip")).to_have_text("Stored example")
        assert Image.open(export_file(page, "Slide: Result", "PNG", tmp_path / "slide.png")).size == (1920, 1080)
        click_button(page, "Craft")
        expect(page.get_by_role("alert")).to_contain_text("could not be downloaded")
        open_section(page, "gallery")
        expect(page.locator(".gallery button")).to_have_count(20)


def test_after_prefetch_a_run_on_real_weights_needs_no_network_and_downloads_what_it_shows(create_page, tmp_path):
    subprocess.run([sys.executable, "-m", "foolscope", "prefetch"], check=True)
    source_path = ASSETS / "photos/panda.jpg"
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))
        with run_server(HF_ENDPOINT=f"http://127.0.0.1:{refusing_socket.getsockname()[1]}") as (server_url, _):
            page = create_page(server_url)
            open_tab(page, "Any target")
            page.locator("#source-picker input").set_input_files(source_path)
            page.locator("#target-picker select").select_option("jaguar")
            click_button(page, "Run")
            expect(page.locator(".source q")).to_contain_text("panda", timeout=600_000)
            expect(page.locator(".adversarial .bars")).to_contain_text("jaguar")
            assert page.evaluate(GET_MAX_OVERFLOW) <= 1
            path = download_file(page, page.get_by_role("button", name="Download PNG"), tmp_path / "adversarial.png")
    assert load_classifier("resnet50", "cpu").predict(load_photo(path))[0][0].label == "jaguar"
    assert (load_photo(path, size="full").int() - load_photo(source_path, size="full").int()).abs().max() == 16
