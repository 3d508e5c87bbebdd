"""The game as a participant meets it: a slow network, phones, shared computers and platforms."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from browser_helpers import (
    KEY_NAMES,
    click_button,
    drop_first_reply,
    open_page,
    press_keys,
    read_trials,
    skip_without_node_package,
)
from playwright.sync_api import expect

from helpers import wait_until

FIREFOX = shutil.which("firefox") or shutil.which("firefox-esr")
KEYS_BY_GAME = ".>>.>>.<.....", "<<.<.>.."  # The first has more shots than the game does.
INTENDED_ARMS = [6, 8, 10, 9, 4, 3, 4, 4]
# Each move's reply takes 250 ms. The second is lost after the move was stored; the fourth is a 500.
SLOW_NETWORK_SCRIPT = """{
  const [realFetch, wait] = [fetch, setTimeout];
  let moveCount = 0;
  window.fetch = async (url, options) => {
    const number = url.endsWith("/moves") && ++moveCount;
    if (number === 4) return new Response("Internal Server Error", { status: 500 });
    const response = await realFetch(url, options);
    if (number) await new Promise((resolve) => wait(resolve, 250));
    if (number === 2) throw new TypeError("the reply was lost");
    return response;
  };
}"""
FAST_TIMERS_SCRIPT = "{ const wait = setTimeout; window.setTimeout = (f, ms) => wait(f, ms / 10) }"
LAYOUT_SCRIPT = """async () => {
  const { computeLayout } = await import("./static/js/game/renderer.js");
  const { clientWidth: width, clientHeight: height } = document.querySelector("canvas");
  return { width, height, ...computeLayout(width, height, 12, 24) };
}"""


def create_study(client, pulls=1, blocks=("play",), rewards_seen=True, **settings):
    design = {"pulls": pulls, "blocks": blocks, "teachers": {"a": 0}, "rewards_seen": rewards_seen}
    study = client.studies.create("Study", design=design, repeats=1, **settings).id
    return study, client.studies.link(study)


def expect_notice(page, title):
    expect(page.get_by_role("heading", name=title, exact=True)).to_be_visible()


def play_one_shot(page):
    click_button(page, "Play")
    press_keys(page, ".")
    expect_notice(page, "Thank you")


@pytest.fixture
def player(anonymous_page):
    anonymous_page.context.add_init_script(FAST_TIMERS_SCRIPT)
    return anonymous_page


def test_exactly_the_intended_choices_are_stored_on_a_slow_network(anonymous_page, client):
    page, (study, link) = anonymous_page, create_study(client, 4, ["play-play"])
    page.add_init_script(SLOW_NETWORK_SCRIPT + FAST_TIMERS_SCRIPT)
    page.goto(link)
    click_button(page, "Start")
    click_button(page, "Play")
    press_keys(page, KEYS_BY_GAME[0])
    wait_until(lambda: press_keys(page, ".") or page.locator("#notice").is_visible(), 90)
    press_keys(page, "." * 10)
    expect(page.locator("#notice")).to_contain_text("the same asteroids")
    page.keyboard.press("Enter")
    page.wait_for_timeout(300)
    press_keys(page, KEYS_BY_GAME[1])
    expect_notice(page, "Thank you")
    trials = read_trials(client, study)
    assert [int(trial["arm"]) for trial in trials] == INTENDED_ARMS
    assert int(trials[4]["reaction_ms"]) >= 290


@pytest.mark.long
@pytest.mark.skipif(not FIREFOX, reason="Firefox is not on PATH")
@skip_without_node_package("puppeteer-core")
def test_firefox_stores_the_intended_choices_too(client):
    study, link = create_study(client, 4, ["play-play"])
    keys = json.dumps([[KEY_NAMES[key] for key in keys] for keys in KEYS_BY_GAME])
    script = Path(__file__).with_name("play_in_firefox.mjs")
    subprocess.run(["node", script, FIREFOX, link, SLOW_NETWORK_SCRIPT, keys], check=True)
    assert [int(trial["arm"]) for trial in read_trials(client, study)] == INTENDED_ARMS


def test_long_text_opens_at_its_top_and_space_does_not_enroll(player, client):
    study, link = create_study(client, welcome="Read this line.\n" * 190)
    player.goto(link)
    expect(player.locator("#notice h1")).to_be_in_viewport()
    press_keys(player, "." * 12)
    expect(player.locator("#notice h1")).not_to_be_in_viewport()
    assert client.studies.get(study).players == 0


@pytest.mark.parametrize("template", ["{url}#{token}?{query}", "{url}?{query}#{token}"])
def test_a_platform_participant_consents_is_checked_and_is_redirected(player, client, template):
    study, link = create_study(
        client,
        consent="Do you agree?",
        recorded_parameters=["PROLIFIC_PID"],
        questions=[{"text": "A gem is", "options": ["a miss", "a mineral"], "answer": "a mineral"}],
        groups={"only": {"instructions": "<b>For your group.</b>"}},
        completion_url=f"{client.url}/healthz?id={{PROLIFIC_PID}}",
        decline_url=f"{client.url}/healthz?declined",
    )
    url, token = link.split("#")
    link = template.format(url=url, token=token, query="STUDY_ID=1&PROLIFIC_PID=abc")
    player.goto(link)
    click_button(player, "I do not agree")
    player.wait_for_url("**/healthz?declined")
    player.goto(link)
    click_button(player, "I agree")
    click_button(player, "Start")
    expect(player.locator("#notice")).to_contain_text("<b>For your group.</b>")
    click_button(player, "Go on")
    for option, expected_text in ("a miss", "2 attempts"), ("a mineral", "1 attempt left"):
        expect(player.locator("#notice")).to_contain_text(expected_text)
        player.get_by_label(option).check()
        click_button(player, "Submit")
    click_button(player, "Play")
    press_keys(player, ".")
    player.wait_for_url("**/healthz?id=abc")
    (info,) = client.studies.list_players(study)
    assert (info.parameters, info.attempts) == ({"PROLIFIC_PID": "abc"}, 2)
    assert (info.state, client.studies.get(study).declined) == ("finished", 1)


def test_two_tabs_and_a_lost_reply_make_one_player(player, client):
    study, link = create_study(client, 3)
    drop_first_reply(player, "**/play/players")
    other_tab = player.context.new_page()
    for page in player, other_tab:
        page.goto(link)
    for page in player, other_tab:
        click_button(page, "Start")
        click_button(page, "Play")
    press_keys(player, "<.")
    expect(player.locator("#tank .hit, #tank .miss")).to_have_count(1)
    press_keys(other_tab, ">..")
    expect_notice(other_tab, "This game is open in another tab")
    assert client.studies.get(study).players == 1
    assert [trial["arm"] for trial in read_trials(client, study)] == ["5"]


def test_a_shared_computer_gives_each_participant_their_own_code(player, client):
    study, link = create_study(client)
    player.goto(link)
    click_button(player, "Start")
    play_one_shot(player)
    first_code = player.locator("#notice code").inner_text()
    next_page = player.context.new_page()
    next_page.goto(link)
    expect_notice(next_page, "Is this your first time?")
    assert first_code not in next_page.content()
    click_button(next_page, "I am a new participant")
    click_button(next_page, "Start")
    play_one_shot(next_page)
    codes = {first_code, next_page.locator("#notice code").inner_text()}
    assert codes == {info.id for info in client.studies.list_players(study)}
    assert len(codes) == 2
    player.reload()
    expect(player.locator("#notice code")).to_have_text(first_code)
    client.studies.revoke_links(study)
    player.reload()
    expect(player.locator("#notice code")).to_have_text(first_code)
    next_page.goto("about:blank")
    next_page.goto(link)
    expect(next_page.locator("#notice")).to_contain_text("withdrawn this link")


@pytest.mark.long
def test_links_with_different_queries_are_different_players(player, client):
    study, link = create_study(client)
    for external_id in "first-person", "second-person":
        player.goto("about:blank")
        player.goto(f"{link}?PROLIFIC_PID={external_id}")
        click_button(player, "Start")
        play_one_shot(player)
    assert [info.parameters for info in client.studies.list_players(study)] == [{}, {}]
    assert "person" not in player.evaluate("JSON.stringify([localStorage, sessionStorage])")


@pytest.mark.parametrize("device", ["iPhone 13", "iPhone 13 landscape"])
@pytest.mark.long
def test_the_game_is_playable_on_a_phone(playwright, browser, client, device):
    study, link = create_study(client, 2, ["watch-play"], rewards_seen=False)
    with open_page(browser, **playwright.devices[device]) as page:
        page.add_init_script(FAST_TIMERS_SCRIPT)
        page.goto(link)
        expect(page.locator("#notice")).to_contain_text("Shoot button")
        page.get_by_role("button", name="Start").tap()
        expect(page.locator("#notice")).to_contain_text("A grey dot marks")
        page.get_by_role("button", name="Watch").tap()
        page.get_by_role("button", name="Play").tap()
        layout = page.evaluate(LAYOUT_SCRIPT)
        assert 12 * layout["columnWidth"] <= layout["width"]
        assert layout["asteroidY"] + layout["radius"] < layout["shipY"] - layout["shipSize"]
        assert layout["markerSpacing"] > 8
        for name in "Left", "Shoot", "Right", "Right", "Shoot":
            button = page.get_by_role("button", name=name)
            expect(button).to_be_in_viewport(ratio=1)
            button.tap()
        expect_notice(page, "Thank you")
    trials = read_trials(client, study)
    assert [trial["arm"] for trial in trials if trial["who"] == "self"] == ["5", "7"]
