"""The dashboard and the game, in headless Chromium."""

import csv
import functools
import http.server
import io
import threading
import zipfile
from pathlib import Path

import pytest
from browser_helpers import click_button
from playwright.sync_api import expect

import watchlearn
from helpers import SMALL, wait_until
from watchlearn_server.gateway.pages import STATIC_DIRECTORY

pytestmark = pytest.mark.system

XSS_PAYLOAD = "<img src=x onerror=alert(1)><script>"
POINT_COUNT_SCRIPT = "() => document.querySelector('.chart')?.data?.[1]?.x.length"


def test_example_specs_are_valid():
    kinds = [watchlearn.load_spec(file).kind for file in (STATIC_DIRECTORY / "examples").iterdir()]
    assert sorted(set(kinds)) == ["bandit", "train"]


def test_job_is_corrected_submitted_monitored_and_cancelled(page, client):
    page.get_by_role("link", name="New job").click()
    spec = "env: cartpole\nsteps: 50000000\neval: {every: 50000}\nagents:\n  dqn:\n    gama: 0.9\n"
    page.get_by_label("The spec").fill(spec)
    click_button(page, "Start the job")
    expect(page.locator(".invalid-line")).to_have_text("6unknown field; did you mean gamma?")
    page.get_by_label("The spec").fill(spec.replace("gama", "gamma"))
    click_button(page, "Start the job")
    first = wait_until(lambda: page.evaluate(POINT_COUNT_SCRIPT), 120)
    wait_until(lambda: page.evaluate(POINT_COUNT_SCRIPT) > first)
    expect(page.locator("main")).to_contain_text("left")
    click_button(page, "Cancel")
    expect(page.locator(".badge")).to_have_text("cancelled")
    assert client.jobs.get(page.url.split("/")[-1]).info.state == "cancelled"


def test_names_are_escaped_in_pages_charts_reports_and_csv(page, client):
    agents = {XSS_PAYLOAD: {"algorithm": "dqn"}, "=1+1": {"algorithm": "trust"}}
    first, second = (
        client.submit(SMALL | {"name": XSS_PAYLOAD, "agents": agents}).wait() for _ in "12"
    )
    for index in 0, 1:
        page.get_by_label(f"Compare {XSS_PAYLOAD}").nth(1).wait_for()
        page.get_by_label(f"Compare {XSS_PAYLOAD}").nth(index).check()
    click_button(page, "Compare")
    label = f"{XSS_PAYLOAD} ({second.job[-8:]}): {XSS_PAYLOAD}"
    expect(page.locator(".legendtext").first).to_have_text(label)
    page.get_by_label(f"Show {label}").press("Space")
    expect(page.locator(".legendtext")).to_have_count(3)
    page.goto(f"{client.url}/#/jobs/{first.job}")
    expect(page.locator("h1")).to_have_text(XSS_PAYLOAD)
    click_button(page, "Play")
    expect(page.locator("main")).to_contain_text("watching")
    with page.expect_download() as download:
        click_button(page, "Download the data")
    scores = zipfile.ZipFile(download.value.path()).read("scores.csv").decode()
    assert {row["agent"] for row in csv.DictReader(io.StringIO(scores))} == {XSS_PAYLOAD, "'=1+1"}
    page.get_by_role("link", name="Open the report").click()
    expect(page.frame_locator("iframe").locator("h1")).to_have_text(XSS_PAYLOAD)
    page.goto(f"{client.url}/#/agents-of/{second.job}")
    page.get_by_role("link", name=f"{XSS_PAYLOAD}/0").click()
    click_button(page, "Play an episode")
    expect(page.locator("main")).to_contain_text("This episode scored")


def test_dataset_is_uploaded_and_inspected(page):
    Path("walks.csv").write_text("episode,x,action\n0,0.5,1\n0,0.7,0\n1,0.1,1\n")
    page.get_by_role("link", name="Datasets").click()
    page.get_by_label("File").set_input_files("walks.csv")
    click_button(page, "Upload")
    expect(page.get_by_label("Columns: observation")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Columns: observation").fill("x")
    click_button(page, "Upload")
    expect(page.locator(".figures")).to_contain_text("Steps3Episodes2")


def test_agent_learns_from_keyboard_demonstrations(page, client):
    page.get_by_role("link", name="Teach by hand").click()
    page.get_by_label("Its name").fill("learner")
    click_button(page, "Start teaching")
    click_button(page, "Flat out")
    for key in [*["ArrowRight"] * 8, "c", *["ArrowDown"] * 8] * 2:
        page.keyboard.press(key)
    expect(page.locator(".figures")).to_contain_text("Your last walk17 steps")
    expect(page.locator(".figures")).to_contain_text("Its last walk17 steps")
    assert client.datasets.get("learner lessons").episodes == 2
    page.get_by_role("link", name="learner", exact=True).click()
    expect(page.get_by_role("heading", name="Trust in each teacher")).to_be_visible()


def test_study_resumes_after_reload_and_is_fitted(page, browser):
    page.get_by_role("link", name="Studies").click()
    page.get_by_label("Name").fill("=1+1")
    page.get_by_label("Shots in a game").fill("2")
    click_button(page, "Create the study")
    click_button(page, "Make a link")
    with browser.new_context() as context:
        player, shot_count = context.new_page(), 0
        player.add_init_script("const wait = setTimeout; window.setTimeout = (then) => wait(then)")
        player.goto(page.locator("#study-link").get_attribute("href"))
        click_button(player, "Start")
        for _ in range(30):
            player.locator("#notice button").wait_for()
            is_own_turn = player.locator("#role").inner_text() == "Your turn"
            position = player.locator("#position").inner_text()
            player.keyboard.press("Enter")
            if not is_own_turn:
                expect(player.locator("#position")).not_to_have_text(position)
                continue
            player.keyboard.press("ArrowLeft")
            player.keyboard.press(" ")
            expect(player.locator("#tank .hit, #tank .miss")).to_have_count(1)
            if (shot_count := shot_count + 2) == 10:
                player.reload()
                click_button(player, "Go on")
                expect(player.locator("#position")).to_have_text(position)
                expect(player.locator("#tank .hit, #tank .miss")).to_have_count(1)
            player.keyboard.press(" ")
        expect(player.locator("#notice h1")).to_have_text("Thank you")
    expect(page.locator(".figures")).to_contain_text("Started1Finished1")
    with page.expect_download() as download:
        click_button(page, "Download CSV")
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [row["arm"] for row in rows if row["who"] == "self"] == ["5"] * shot_count
    assert sorted(row["condition"] for row in rows[::6]) == sorted(
        2 * list({row["condition"] for row in rows})
    )
    assert (len(rows), shot_count) == (60, 44)
    click_button(page, "Fit the models")
    expect(page.locator("main")).to_contain_text(rows[0]["participant"])


def test_cross_site_requests_and_framing_are_rejected(page, client, tmp_path):
    (tmp_path / "index.html").write_text("<title>Elsewhere</title>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}")
        csrf_script = """(url) => fetch(url, {
            method: 'POST', mode: 'no-cors', credentials: 'include',
            body: '{env: cartpole, steps: 1}'
        })"""
        with page.expect_response("**/v1/jobs") as response:
            page.evaluate(csrf_script, f"{client.url}/v1/jobs")
        assert response.value.status == 401
        with page.expect_event("console", lambda message: "frame-ancestors" in message.text):
            page.evaluate("(url) => document.body.innerHTML = `<iframe src='${url}'>`", client.url)
        site.shutdown()


def test_outage_banner_is_shown_until_the_service_recovers(page, client):
    page.context.set_offline(True)
    expect(page.get_by_role("alert").first).to_contain_text("The service is unavailable")
    client.submit(SMALL | {"name": "Meanwhile", "seeds": 1})
    page.context.set_offline(False)
    expect(page.get_by_role("link", name="Meanwhile")).to_be_visible()
    expect(page.locator("#outage-banner")).to_be_hidden()


def test_sign_in_link_is_single_use(anonymous_page, client):
    anonymous_page.goto(link := client.dashboard_link())
    anonymous_page.get_by_role("link", name="Service").click()
    click_button(anonymous_page, "Sign out")
    expect(anonymous_page.get_by_label("Token")).to_be_visible()
    anonymous_page.goto(link)
    expect(anonymous_page.locator("main")).to_contain_text("This link is used or too old")


def test_continuous_actions_are_summarised_by_their_ranges(page, client, tmp_path):
    (tmp_path / "torques.csv").write_text("obs_0,action_0,action_1\n1,0.5,-3\n2,1.5,8\n3,2.5,1\n")
    client.datasets.upload(tmp_path / "torques.csv", "torques")
    page.get_by_role("link", name="Datasets").click()
    page.get_by_role("link", name="torques").click()
    expect(page.get_by_role("row", name="0 0.5 1.5 2.5")).to_be_visible()
    expect(page.get_by_role("row", name="1 -3 2 8")).to_be_visible()
