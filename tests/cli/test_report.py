"""The report, opened from disk in a real browser with the network off."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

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
    with opened(browser, report) as page:
        yield page


@contextmanager
def opened(browser, report):
    context = browser.new_context(offline=True)
    page, requests, errors = context.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
    page.goto(report.as_uri())
    yield page
    context.close()
    sounds = report.with_name("report_audio").as_uri()
    assert [url for url in requests if not url.startswith(("data:", sounds))] == [report.as_uri()]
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

    assert sort_by("mstft") == ["take 10", MARKUP, "take 9"]
    assert sort_by("mstft") == [MARKUP, "take 10", "take 9"]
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


def test_a_comparison_plays_each_clip_from_every_system_side_by_side(browser):
    for folder, seconds in {"real": 0.3, "a": 0.4, "b": 0.5}.items():
        for name in GENERATED:
            save_audio(f"{folder}/{name}.wav", sing([60, 64], seconds), 16000)
    Path("items.csv").write_text("name,lyrics\ntake 9,<b>la</b> 啦\n", "utf-8")
    options = "--reference real --items items.csv --metrics duration --out out"
    main(["compare", "<i>ours</i>=a", "theirs=b", *options.split()])
    with opened(browser, Path("out").rename("moved").absolute() / "report.html") as page:
        assert page.locator("article h3").all_text_contents() == sorted(GENERATED)
        card = page.locator("article").last
        assert card.locator(".lyrics").text_content() == "<b>la</b> 啦"
        assert card.locator("label").all_text_contents() == ["(reference)", "<i>ours</i>", "theirs"]
        players = card.locator("audio").all()
        assert [each.evaluate("async p => (await p.play(), p.duration)") for each in players] == [0.6, 0.8, 1]
        assert len({each.bounding_box()["y"] for each in players}) == 1
        assert page.locator("#means .best").all_text_contents() == ["0.20"]
        assert [page.locator(tag).count() for tag in ("img", "i", "b")] == [0, 0, 0]
