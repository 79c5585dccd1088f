"""A scripted rater takes each kind of test in Chromium: by keyboard from a folder, by touch from a host."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lightning_vocal.audio import save_audio
from lightning_vocal.cli import main
from tests.cli.test_report import browser  # noqa: F401
from tests.evaluation.raters import OPINIONS, make_test, opinions
from tests.metrics.sounds import sing

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
QUESTION = "<b>How natural</b> is it? </script>"
FAST = """const play = HTMLMediaElement.prototype.play;
HTMLMediaElement.prototype.play = function () { this.playbackRate = 16; return play.call(this); };"""


@pytest.fixture
def host(isolated):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path.cwd())
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Rater:
    def __init__(self, page, key, is_phone):
        self.page, self.kind, self.opinions, self.is_phone = page, key["kind"], opinions(key), is_phone

    def press(self, control):
        control.tap() if self.is_phone else control.press("Space")

    def hear(self):
        for button in self.page.locator("main:visible .play").all():
            assert self.page.locator("main:visible .main").is_disabled()
            self.press(button)
            self.page.wait_for_function("() => players.every(({ audio }) => audio.paused && !audio.seeking)")
            button.and_(self.page.locator(".heard")).wait_for()

    def rate(self):
        assert not self.page.locator("#answers input:enabled").count()
        self.hear()
        sounds = self.page.evaluate("state.trials[state.at].sounds")
        if self.kind == "mushra":
            for sound, slider in zip(sounds, self.page.locator("#answers input").all(), strict=True):
                if self.is_phone:
                    slider.tap()
                    slider.fill(str(self.opinions[sound]))
                for name in [] if self.is_phone else ["Home", *["PageUp"] * (self.opinions[sound] // 10)]:
                    slider.press(name)
        else:
            value = self.opinions[sounds[-1]] if sounds[-1] in self.opinions else -self.opinions[sounds[0]]
            self.press(self.page.locator(f"input[value='{value}']"))


@pytest.mark.parametrize("device", ["desktop", "phone"])
@pytest.mark.parametrize("kind", OPINIONS)
def test_a_rater_completes_the_test_through_a_reload(browser, host, kind, device):  # noqa: F811
    key, errors = make_test(kind, "--clips", "1", "--question", QUESTION), []
    with browser.new_context(**PHONE if device == "phone" else DESKTOP) as context:
        context.add_init_script(FAST)
        rater = Rater(page := context.new_page(), key, device == "phone")
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{host if rater.is_phone else Path.cwd().as_uri()}/{kind}/site/index.html")
        assert (
            page.evaluate("new Set(Array.from({ length: 20 }, () => JSON.stringify(newState().trials))).size")
            > 15
        )
        rater.hear()
        page.screenshot(path="welcome.png")
        rater.press(page.locator("#start"))
        for trial in range(1 + int(page.locator("#count").text_content())):
            rater.rate()
            if trial == 1:
                before = page.locator("#trial").aria_snapshot()
                page.reload()
                assert page.locator("#trial").aria_snapshot() == before
                assert page.locator("#question").text_content() == QUESTION
                assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
                page.screenshot(path="trial.png")
            rater.press(page.locator("#next"))
        with page.expect_download() as saved:
            rater.press(page.locator("#save"))
        saved.value.save_as(f"{kind}/ratings/{saved.value.suggested_filename}")
        assert not errors and not page.locator("#problem").text_content()
    main(["table", kind, "--out", "table"])
    systems = json.loads(Path("table/summary.json").read_text())["systems"]
    assert {name: own["scores"][kind]["mean"] for name, own in systems.items()} == {
        name: OPINIONS[kind].get(name, 0) for name in systems
    }


def test_skipping_ahead_is_not_hearing_and_switching_keeps_the_place(browser):  # noqa: F811
    save_audio("long.wav", sing([60], 20), 16000)
    main(["listen", "A=long.wav", "--reference", "long.wav", "--kind", "mushra", "--out", "test"])
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(Path("test/site/index.html").absolute().as_uri())
        page.locator(".play").click()
        page.evaluate("players[0].audio.currentTime = 19.9")
        page.wait_for_function("() => players[0].audio.ended")
        assert page.locator("#start").is_disabled()
        page.evaluate("advance(), state.heard.push(state.trials[0].sounds[0])")
        page.locator("#players .play").click()
        page.evaluate("players.at(-1).audio.currentTime = 5")
        for place in (0, 1):  # only the first has been heard
            page.locator("#answers .play").nth(place).click()
            assert page.evaluate(f"players[{place}].audio.currentTime >= 5") == (place == 0)
