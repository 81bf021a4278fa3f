"""The page at /, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.servers import API_KEY, run_server

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
ENGLISH, GERMAN = "The dog sees a red ball.", "Der Hund sieht einen roten Ball."
pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="requires Chromium on PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH)


@pytest.fixture
def page(browser, client):
    """Fails the test if the page raises an error, opens a dialog or requests another origin."""
    page, events = browser.new_page(), []
    page.on("pageerror", events.append)
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda x: x.url.startswith(("http://127.0.0.1:", "blob:", "data:")) or events.append(x.url))
    page.goto(client.url)
    expect(page.locator("#target")).to_have_value("de")
    yield page
    page.close()
    assert not events


def test_typing_shows_the_translation_and_pointing_shows_the_source(page):
    page.locator("#input").fill(ENGLISH)
    expect(page.locator("#output")).to_have_text(GERMAN)
    expect(page.locator("#alternatives li")).to_have_count(3)
    page.locator("#output span", has_text="roten").hover()
    expect(page.locator("#context mark")).to_have_text("red")


def test_keyboard_alone_reaches_each_words_source(page):
    page.keyboard.type(ENGLISH)
    expect(page.locator("#output")).to_have_text(GERMAN)
    for key in ("Tab", "Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#context mark")).to_have_text("dog")


def test_markup_stays_text_and_warnings_are_shown(page, client):
    text = '<script>alert(1)</script> <img src=x onerror="alert(2)"> The dog sees 1234 red balls.'
    expected = client.post_translation(text).json()
    page.locator("#input").fill(text)
    expect(page.locator("#output")).to_have_text(expected["translatedText"])
    expect(page.locator("#warnings li")).to_have_text(expected["warnings"])
    assert "<script>" in expected["translatedText"] and expected["warnings"]
    page.locator("#output span").first.hover()
    assert page.locator("main script, main img").count() == 0


def test_right_to_left_text_on_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.locator("#input").fill("שלום עולם " + "א" * 80)
    expect(page.locator("#output")).to_contain_text("שלום")
    for selector in ("#input", "#output"):
        expect(page.locator(selector)).to_have_css("direction", "rtl")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_dropped_document_comes_back(page):
    create_transfer = (
        "([name, text]) => { const x = new DataTransfer(); x.items.add(new File([text], name)); return x }"
    )
    with page.expect_download() as download:
        transfer = page.evaluate_handle(create_transfer, ["<i>ü.md", f"# {ENGLISH}\n"])
        page.dispatch_event("#input", "drop", {"dataTransfer": transfer})
    assert download.value.path().read_text() == f"# {GERMAN}\n"
    expect(page.locator("#file-status a")).to_have_text("<i>ü.de.md")
    page.locator("#file").set_input_files({"name": "a.pdf", "mimeType": "application/pdf", "buffer": b"%PDF"})
    expect(page.locator("#file-status")).to_contain_text("not a supported file")


def test_key_is_asked_for(page, demo_run):
    expect(page.locator("#key")).to_be_hidden()
    with run_server([demo_run], API_KEY) as client:
        page.goto(client.url)
        page.locator("#input").fill(ENGLISH)
        expect(page.locator("#error")).to_contain_text("api_key")
        page.locator("#key").fill(API_KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#output")).to_have_text(GERMAN)
        page.goto("about:blank")


def test_openapi_page_loads_without_the_internet(page):
    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("/translate_file")).to_be_visible()
