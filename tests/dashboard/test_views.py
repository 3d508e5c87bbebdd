"""The dashboard shows the truth, and keeps the user's input."""

import csv
import re
import zipfile
from pathlib import Path

import httpx
import pytest
from browser_helpers import click_button, drop_first_reply, press_keys
from playwright.sync_api import expect

import watchlearn
from helpers import ENDLESS, SMALL, get_store, wait_until
from watchlearn_server.jobs import format_failure
from watchlearn_server.store.compilation import report_compilation

# The number of mean points that lie outside the axes that Plotly drew, and the number in all.
POINT_COUNTS_SCRIPT = """() => {
  const { data = [], _fullLayout: layout } = document.querySelector(".chart") ?? {};
  const isOutside = ({ range: [low, high] }, value) => value < low || value > high;
  const points = data.filter((trace) => trace.name).flatMap(({ x, y }) =>
    x.map((_, i) => isOutside(layout.xaxis, x[i]) || isOutside(layout.yaxis, y[i])));
  return [points.filter(Boolean).length, points.length];
}"""
# Draws a curve whose interval is first very wide and then narrow, as when more seeds arrive.
NARROWING_INTERVAL_SCRIPT = """async () => {
  const { createChart } = await import("./static/js/charts.js");
  const { element, draw } = createChart({ signal: new AbortController().signal });
  document.body.replaceChildren(element);
  for (const [mean, width] of [[[10, 11], 500], [[10, 11, 400], 1]]) {
    const [low, high] = [-width, width].map((offset) => mean.map((value) => value + offset));
    await draw([["a", { x: mean.map((_, i) => i), mean, low, high }]], { x: "x", y: "y" });
  }
}"""
TINY = SMALL | {"steps": 200, "seeds": 1, "agents": {"dqn": {"preset": "paper"}}}


def open_route(page, client, route):
    page.goto(f"{client.url}/#/{route}")


def start_job(page, client):
    click_button(page, "Start the job")
    page.wait_for_url("**/#/jobs/*")
    return client.jobs.get(page.url.split("/")[-1])


def test_the_axes_follow_a_curve_whose_interval_narrows(page):
    page.evaluate(NARROWING_INTERVAL_SCRIPT)
    assert page.evaluate(POINT_COUNTS_SCRIPT) == [0, 3]


@pytest.mark.long
def test_the_curves_of_a_many_seed_job_stay_within_the_axes(page, client):
    page.get_by_role("link", name="New job").click()
    editor = page.get_by_label("The spec")
    editor.fill(editor.input_value().replace("seeds: 30", "seeds: 10"))
    start_job(page, client)
    point_counts = set()
    while not page.get_by_role("link", name="Open the report").is_visible():
        outside_count, point_count = page.evaluate(POINT_COUNTS_SCRIPT)
        assert outside_count == 0
        point_counts.add(point_count)
        page.wait_for_timeout(300)
    expect(page.get_by_role("heading", name="Trust in each teacher")).to_be_visible()
    assert page.evaluate(POINT_COUNTS_SCRIPT) == [0, 120]
    assert max(point_counts) > 0


def test_an_edited_teacher_and_budget_take_effect_in_a_rerun(page, client):
    spec = TINY | {"agents": {"bc": {"preset": "paper"}}}
    first = client.submit(spec)
    first.wait()
    expected = client.submit(spec | {"teachers": ["random"], "steps": 400}).wait().spec

    def edit_spec(text):
        return text.replace("expert", "random").replace("steps: 200", "steps: 400")

    open_route(page, client, f"jobs/{first.id}")
    page.get_by_role("link", name="Edit and run again").click()
    editor = page.get_by_label("The spec")
    editor.fill(f"# A comment.\n{edit_spec(editor.input_value())}")
    second = start_job(page, client)
    assert second.wait().spec == expected
    page.get_by_role("link", name="Edit and run again").click()
    assert editor.input_value().startswith("# A comment.")
    Path("edited.yaml").write_text(edit_spec(first.fetch_report()["spec.yaml"].decode()))
    assert client.submit("edited.yaml").wait().spec == expected


@pytest.mark.long
def test_a_job_without_a_submitted_spec_says_what_to_edit(page, client, service):
    job = client.submit(TINY)
    get_store(service).connection.call("hdel", f"wl:job|{job.id}", "submitted")
    open_route(page, client, f"new/{job.id}")
    assert "every default is filled in" in page.get_by_label("The spec").input_value()
    assert start_job(page, client).wait().spec == job.wait().spec


@pytest.mark.long
def test_the_fit_of_a_study_runs_again_and_its_download_has_the_trials(page, client):
    design = {"arms": 2, "pulls": 4, "blocks": ["play"]}
    settings = {"groups": {"a": {}, "b": {}}, "recorded_parameters": ["pid"]}
    study = client.studies.create("Fit", design=design, repeats=1, **settings).id
    headers = {"Authorization": f"Bearer {client.studies.link(study).split('#')[1]}"}
    with httpx.Client(base_url=f"{client.url}/v1/play", headers=headers, timeout=120) as http:
        for pid in "xy":
            player = http.post("/players", json={"parameters": {"pid": pid}}).json()["player"]
            for step in range(4):
                http.post(f"/players/{player}/moves", json={"step": step, "arm": step % 2})
    first = client.studies.fit(study)
    expected = first.wait().participants
    client.studies.delete(study)
    open_route(page, client, f"new/{first.id}")
    assert start_job(page, client).wait().participants == expected
    with page.expect_download() as download:
        click_button(page, "Download the data")
    text = zipfile.ZipFile(download.value.path()).read("input-trials.csv").decode()
    rows = list(csv.DictReader(text.splitlines()))
    assert (len(rows), "link_pid" in rows[0]) == (8, False)


def test_a_draft_survives_navigation_a_reload_and_another_example(page):
    page.get_by_role("link", name="New job").click()
    click_button(page, "A population")
    editor = page.get_by_label("The spec")
    example = editor.input_value()
    editor.fill("env: mine")
    page.get_by_role("link", name="Datasets").click()
    page.go_back()
    page.reload()
    expect(editor).to_have_value("env: mine")
    click_button(page, "Social bandits")
    click_button(page, "A population")
    expect(editor).to_have_value("env: mine")
    click_button(page, "Discard my edits")
    expect(editor).to_have_value(example)


def test_a_second_click_after_a_lost_reply_creates_nothing_new(page, client):
    for route, label, value, button, path in [
        ("new", "The spec", str(TINY | {"name": "Once"}), "Start the job", "jobs"),
        ("studies", "Name", "Once", "Create the study", "studies"),
    ]:
        drop_first_reply(page, f"**/v1/{path}")
        open_route(page, client, route)
        page.get_by_label(label, exact=True).fill(value)
        click_button(page, button)
        expect(page.locator("main")).to_contain_text("did not respond")
        click_button(page, button)
        expect(page.locator("h1")).to_have_text("Once")
    assert [job.name for job in client.jobs.list()].count("Once") == 1
    assert [study.settings.name for study in client.studies.list()].count("Once") == 1


def test_updates_of_the_job_list_keep_a_click_and_the_focus(page, client):
    job = client.submit(ENDLESS | {"name": "Changing"})
    checkbox = page.get_by_label("Compare Changing")
    checkbox.hover()
    page.mouse.down()
    job.cancel()
    expect(page.get_by_role("row", name="Changing")).to_contain_text("cancelled")
    page.mouse.up()
    client.submit(TINY | {"name": "Inserted"})
    expect(page.get_by_role("link", name="Inserted")).to_be_visible()
    expect(checkbox).to_be_checked()
    expect(checkbox).to_be_focused()


@pytest.mark.long
def test_a_comparison_tells_its_jobs_apart(page, client):
    first, second, deleted = (client.submit(TINY | {"name": "Same"}).wait().job for _ in range(3))
    client.jobs.get(deleted).delete()
    cancelled = client.submit(TINY | {"name": "Cut", "steps": 10**8, "eval": {"every": 1000}})
    open_route(page, client, f"compare/{first},{second},{deleted},{cancelled.id}")
    expect(page.locator(".legendtext")).to_have_count(3)
    cancelled.cancel()
    labels = [f"Same ({first[-8:]}): dqn", f"Same ({second[-8:]}): dqn", "Cut: dqn (cancelled)"]
    expect(page.locator(".legendtext")).to_have_text(labels)
    expect(page.locator("main")).to_contain_text(f"Job {deleted} was deleted")


@pytest.mark.long
def test_agents_sort_by_score_and_replay_new_episodes(page, client):
    spec = {"name": "Scored", "env": "cartpole", "steps": 600, "seeds": 4, "agents": ["dqn"]}
    result = client.submit(spec | {"eval": {"every": 300}}).wait()
    scores = {result.saved("dqn", run.seed): run.kept_score for run in result.agents["dqn"].runs}
    assert {agent.id: agent.score for agent in client.agents.list(result.job)} == scores
    open_route(page, client, f"agents-of/{result.job}")
    links = page.locator("td:first-child a")
    expect(page.get_by_role("link", name="Scored")).to_have_count(4)
    assert [scores[each] for each in links.all_inner_texts()] == sorted(scores.values())[::-1]
    click_button(page, "Score")
    assert [scores[each] for each in links.all_inner_texts()] == sorted(scores.values())
    links.first.click()
    first_observations = []
    for _ in range(2):
        with page.expect_response("**/result") as response:
            click_button(page, "Play an episode")
        first_observations.append(response.value.json()["episodes"][0]["observations"][0])
    assert first_observations[0] != first_observations[1]


@pytest.mark.long
def test_a_failure_shows_its_cause_before_its_traceback(page, client, service):
    job = client.submit(TINY)
    job.wait()
    try:
        raise ValueError("the gripper is stuck")
    except ValueError as error:
        fields = {"state": "failed", "error": format_failure(error)}
    get_store(service).connection.call("hset", f"wl:job|{job.id}", mapping=fields)
    open_route(page, client, f"jobs/{job.id}")
    expect(page.locator("p.problem")).to_have_text("ValueError: the gripper is stuck")
    expect(page.get_by_text("most recent call last")).to_be_hidden()


@pytest.mark.long
def test_a_compiling_job_shows_no_time_estimate(page, client, service):
    job = client.submit(ENDLESS)
    open_route(page, client, f"jobs/{job.id}")

    def is_shown_as_compiling():
        report_compilation(get_store(service).connection, job.refresh())
        return "compiling" in page.locator("main").inner_text()

    wait_until(is_shown_as_compiling)
    assert " left" not in page.locator("main").inner_text()


@pytest.mark.long
def test_signing_out_offline_says_so_and_retries(page, client):
    headers = {"Authorization": f"Bearer {page.evaluate('localStorage["watchlearn token"]')}"}
    page.get_by_role("link", name="Service").click()
    page.route("**/sessions/current", lambda route: route.abort())
    click_button(page, "Sign out")
    page.reload()
    expect(page.locator("main")).to_contain_text("still signed in")
    assert httpx.get(f"{client.url}/v1/me", headers=headers, timeout=60).status_code == 200
    page.unroute("**/sessions/current")
    expect(page.get_by_label("Token")).to_be_visible()
    assert httpx.get(f"{client.url}/v1/me", headers=headers, timeout=60).status_code == 401


@pytest.mark.parametrize("method", ["token", "link"])
def test_a_reader_lands_on_the_linked_job_with_no_write_buttons(anonymous_page, client, method):
    page, job = anonymous_page, client.submit(TINY).wait().job
    token = client.tokens.create(f"dashboard reader by {method}", "read").token
    open_route(page, client, f"jobs/{job}")
    page.get_by_label("Token").press_sequentially(token)
    if method == "token":
        page.keyboard.press("Enter")
    else:
        with watchlearn.Client(client.url, token) as reader:
            page.goto(reader.dashboard_link())
    expect(page.locator("main header").get_by_role("button")).to_have_text(["Download the data"])
    expect(page.get_by_role("link", name="Edit and run again")).to_have_count(0)
    expect(page.get_by_role("link", name="Teach by hand")).to_have_count(0)


@pytest.mark.long
def test_a_study_is_configured_and_its_players_are_managed(page, client):
    page.get_by_role("link", name="Studies").click()
    page.get_by_label("Name", exact=True).fill("Paid")
    for section in "Prolific, or another platform", "Comprehension check":
        page.get_by_text(section).click()
    page.get_by_label("Link parameters to store").fill("PROLIFIC_PID, SESSION_ID")
    page.get_by_label("Bonus for each mineral").fill("0.05")
    page.get_by_label("URL after finishing").fill("nowhere")
    page.get_by_label("Questions").fill("A gem is\na miss\n* a mineral\n\nA cross is\n*a miss\nnil")
    page.reload()
    click_button(page, "Create the study")
    expect(page.get_by_label("URL after finishing")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("URL after finishing").fill("http://127.0.0.1/done")
    click_button(page, "Create the study")
    page.wait_for_url("**/#/studies/*")
    study = client.studies.get(page.url.split("/")[-1])
    assert [question.answer for question in study.settings.questions] == ["a mineral", "a miss"]
    assert study.settings.recorded_parameters == ["PROLIFIC_PID", "SESSION_ID"]
    assert study.settings.bonus_per_mineral == 0.05
    headers = {"Authorization": f"Bearer {client.studies.link(study.id).split('#')[1]}"}
    for external_id in "Ada", "Bob":
        body = {"parameters": {"PROLIFIC_PID": external_id}}
        httpx.post(f"{client.url}/v1/play/players", json=body, headers=headers, timeout=60)
    click_button(page.get_by_role("row", name="Ada"), "Exclude")
    expect(page.get_by_role("row", name="Ada")).to_contain_text("excluded")
    click_button(page.get_by_role("row", name="Bob"), "Erase")
    expect(page.get_by_role("row", name="Bob")).to_have_count(0)
    (player,) = client.studies.list_players(study.id)
    assert (player.parameters["PROLIFIC_PID"], player.excluded) == ("Ada", True)


def test_the_upload_form_takes_the_name_of_the_latest_file(page):
    page.get_by_role("link", name="Datasets").click()
    for name in "first", "second":
        Path(f"{name}.csv").write_text("obs_0,action\n0.5,1\n")
        page.get_by_label("File").set_input_files(f"{name}.csv")
        expect(page.get_by_label("Name", exact=True)).to_have_value(name)


@pytest.mark.long
def test_each_walk_can_be_removed_and_a_lesson_resumes_or_starts_clean(page, client):
    def start_lesson():
        page.get_by_role("link", name="Teach by hand").click()
        page.get_by_label("Its name").fill("pupil")
        click_button(page, "Start teaching")
        click_button(page, "Slow")

    start_lesson()
    for detour_count in range(4):
        press_keys(page, "><" * detour_count + ">" * 8)
        for key in "c", *["ArrowDown"] * 8:
            page.keyboard.press(key)
    lengths = page.locator("tbody td:nth-child(2)")
    expect(lengths).to_have_text(["17 steps", "19 steps", "21 steps", "23 steps"])
    for _ in range(2):
        click_button(page, "Take back my last walk")
    expect(lengths).to_have_text(["17 steps", "19 steps"])
    page.get_by_role("link", name="Jobs").click()
    page.goto("about:blank")
    open_route(page, client, "teach/pupil")
    page.get_by_role("button", name="Remove").first.click()
    expect(lengths).to_have_text(["19 steps"])
    dataset = client.datasets.get("pupil lessons")
    assert (dataset.episodes, dataset.steps) == (1, 19)
    page.get_by_role("link", name="Jobs").click()
    agent = client.agents.get("pupil")
    wait_until(lambda: page.wait_for_timeout(50) or agent.refresh().streams == 0, 120)
    agent.delete()
    start_lesson()
    expect(page.locator("main")).to_contain_text("Your walksNone yet")


@pytest.mark.long
def test_the_agent_learns_a_route_that_overshoots_into_a_wall(page, client):
    page.get_by_role("link", name="Teach by hand").click()
    page.get_by_label("Its name").fill("overshot")
    click_button(page, "Start teaching")
    click_button(page, "Flat out")
    for key in [*["ArrowRight"] * (9 + 2), *["ArrowDown"] * 9] * 2:
        page.keyboard.press(key)
    statistics = page.locator(".figures")
    expect(statistics).to_contain_text("Your last walk20 steps")
    expect(statistics).to_contain_text("Its last walk18 steps")
    expect(statistics).to_contain_text(re.compile(r"Its trust in you(0\.[6-9]|1\.0)"))


@pytest.mark.long
def test_the_api_reference_needs_no_other_host(anonymous_page, client):
    anonymous_page.goto(f"{client.url}/docs")
    expect(anonymous_page.locator("[data-path='/v1/studies/{study}/players']")).to_be_visible()
