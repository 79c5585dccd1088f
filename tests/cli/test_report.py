"""The report, opened from disk in a real browser with the network off."""

import os
import shutil

import pytest

from lightning_vocal.audio.io import save_audio
from lightning_vocal.cli import main
from tests.conftest import unavailable
from tests.metrics.sounds import sing

MARKUP = "<img src=x onerror=\"document.title='run'\"> $worst &amp; 歌"
GENERATED = {
    "take 10": sing([60, 64], seed=1),
    "take 9": sing([60, 64], 0.6, seed=1),
    MARKUP: 9 * sing([50, 71], seed=1),
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    generated, reference = folder / "<b>generated", folder / "reference"
    for name, audio in GENERATED.items():
        save_audio(generated / f"{name}.wav", audio, 16000)
        save_audio(reference / f"{name}.wav", sing([60, 64]), 16000)
    save_audio(generated / "<script>alone.wav", sing([60]), 16000)
    main(["evaluate", str(generated), str(reference), "--out", str(folder), "--worst", "2"])
    return folder / "report.html"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        unavailable("no chromium on PATH", "LIGHTNING_VOCAL_REQUIRE_DATA")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=os.fspath(chromium), args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def page(browser, report):
    context = browser.new_context(offline=True)
    page, requests, errors = context.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
    page.goto(report.as_uri())
    yield page
    context.close()
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
    assert not errors


def names(page):
    return page.locator("#scores td:first-child").all_text_contents()


def test_names_stay_text(page):
    assert names(page) == sorted(GENERATED)
    assert page.locator("article h3").all_text_contents() == [MARKUP, "take 9"]
    assert page.locator("#skipped td").all_text_contents()[:2] == ["<script>alone", "unpaired"]
    assert page.title().endswith("<b>generated")
    assert [page.locator(tag).count() for tag in ("img", "script", "b")] == [2, 1, 0]


def test_the_table_sorts_by_value_with_undefined_scores_last(page):
    def sort_by(heading):
        page.locator("#scores th button", has_text=heading).click()
        return names(page)

    assert sort_by("mel_l1") == ["take 10", MARKUP, "take 9"]
    assert sort_by("mel_l1") == [MARKUP, "take 10", "take 9"]
    assert sort_by("f0_rmse_cents") == ["take 10", "take 9", MARKUP]
    assert sort_by("name") == [MARKUP, "take 9", "take 10"]
    assert page.locator("#scores [aria-sort]").all_text_contents() == ["name"]


def test_the_worst_clips_play_one_at_a_time_and_are_drawn(page):
    page.locator("#scores a", has_text="take 9").click()
    card = page.locator("article:target")
    assert card.locator("h3").text_content() == "take 9"
    assert card.locator("img").evaluate("image => image.naturalWidth") >= 800
    players = card.locator("audio")
    assert [player.evaluate("async p => (await p.play(), p.duration)") for player in players.all()] == [
        1.2,
        0.6,
    ]
    assert players.first.evaluate("player => player.paused && !player.ended")
