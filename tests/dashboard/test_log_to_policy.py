"""From a log to a policy with no spec, and the pages of trained and connected agents."""

import csv
from pathlib import Path

import gymnasium
import httpx
import onnx
import pytest
from browser_helpers import (
    activate,
    click_button,
    drive_with_operator,
    report_missed_deadlines,
    tab_to,
    write_operator_log,
)
from playwright.sync_api import expect

import watchlearn

pytestmark = pytest.mark.long


def type_into(page, locator, text):
    tab_to(page, locator)
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type(text)


def download_with_keyboard(page, button_name):
    with page.expect_download() as download:
        activate(page, "button", button_name)
    return download.value.path()


def assert_video_is_shown(page):
    expect(page.get_by_alt_text("An episode of")).not_to_have_js_property("naturalWidth", 0)


def get_statistic(page, name):
    return page.locator(".figures > div", has_text=name).locator("b")


def test_a_log_becomes_an_exported_policy_by_keyboard(page, client, service):
    write_operator_log("shift.csv")
    activate(page, "link", "Datasets")
    tab_to(page, page.get_by_label("File"))
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files("shift.csv")
    activate(page, "button", "Upload")
    expect(page.get_by_role("row", name="left out")).to_contain_text("driver")
    tab_to(page, page.get_by_text("Correct the columns"))
    page.keyboard.press("Enter")
    type_into(page, page.get_by_label("Columns: group"), "drivr")
    activate(page, "button", "Read the file again")
    expect(page.get_by_text("did you mean driver")).to_be_visible()
    assert client.datasets.get("shift").episodes == 8
    type_into(page, page.get_by_label("Columns: group"), "driver")
    activate(page, "button", "Read the file again")
    expect(page.get_by_role("row", name="group driver")).to_be_visible()
    assert client.datasets.get("shift v2").import_report.explicit_roles == ["group"]
    with pytest.raises(watchlearn.NotFound):
        client.datasets.get("shift")

    environment = page.get_by_role("combobox", name="Environment")
    expect(environment).to_contain_text("CartPole-v1")
    tab_to(page, environment)
    page.keyboard.type("CartPole-v1")
    type_into(page, page.get_by_label("Training steps"), "1500")
    tab_to(page, page.get_by_label("Record a video"))
    page.keyboard.press("Space")
    activate(page, "button", "Train")
    expect(page.get_by_role("heading", name="Operators")).to_be_visible(timeout=400_000)
    job = page.url.split("/")[-1]
    (run,) = client.jobs.get(job).wait().agents["trust"].runs
    for group in run.findings.groups:
        row = (
            page.get_by_role("row")
            .filter(has=page.get_by_role("cell"))
            .filter(has_text=group.group)
        )
        expect(row.first.get_by_role("cell").nth(1)).to_have_text(str(group.episode_count))
    expect(page.get_by_text("Keep 4 of 8 episodes.")).to_be_visible()
    expect(page.get_by_role("cell", name="100, 102, 104, 106")).to_be_visible()
    lines = download_with_keyboard(page, "Download them as CSV").read_text().splitlines()
    kept = [(row["episode"], row["group"]) for row in csv.DictReader(lines)]
    assert kept == [(episode, "ada") for episode in ("100", "102", "104", "106")]
    onnx.checker.check_model(download_with_keyboard(page, "Export as ONNX").read_bytes())
    assert_video_is_shown(page)
    page.get_by_text("Training metrics", exact=True).click()
    page.get_by_label("Metric", exact=True).select_option("td_loss")
    expect(page.locator("details .ytitle")).to_have_text("td_loss")

    activate(page, "link", "This agent")
    activate(page, "button", "Record a video")
    assert_video_is_shown(page)
    assert next(client.jobs.list()).id == job
    headers = {"Authorization": f"Bearer {service.token}"}
    path = f"{client.url}/v1/jobs/{job}/kept-episodes.csv?agent=trust&seed=1"
    assert httpx.get(path, headers=headers, timeout=60).status_code == 404


def test_an_environment_that_does_not_fit_the_log_is_refused(page, client):
    Path("narrow.csv").write_text("obs_0,action\n0.5,1\n0.7,0\n")
    client.datasets.upload("narrow.csv", "narrow")
    page.goto(f"{client.url}/#/datasets/narrow")
    click_button(page, "Train")
    expect(page.locator("main")).to_contain_text("Choose an environment first.")
    page.get_by_role("combobox", name="Environment").select_option("cartpole")
    click_button(page, "Train")
    expect(page.locator("main")).to_contain_text("here it has 4. Choose another environment")


def test_a_connected_agents_page_shows_its_policy_interventions_and_deadlines(page, client):
    env = gymnasium.make("CartPole-v1")
    agent = client.agents.create("corrected", env.observation_space, env.action_space)
    report_missed_deadlines(page, None)
    page.goto(f"{client.url}/#/agents/corrected")
    expect(page.get_by_role("heading", name="No episode has ended yet")).to_be_visible()
    drive_with_operator(agent, 4)
    expect(get_statistic(page, "Episodes ended")).to_have_text("4")
    history = agent.history()
    mean_return = sum(entry.mean_return * entry.episodes for entry in history if entry.episodes) / 4
    shown_return = get_statistic(page, "Mean executed return").inner_text()
    assert float(shown_return) == pytest.approx(mean_return, rel=1e-3)
    expect(page.get_by_role("heading", name="Interventions")).to_be_visible()
    expect(page.get_by_text(f"policy is {agent.refresh().findings.deployed}.")).to_be_visible()
    expect(get_statistic(page, "Missed deadlines")).to_have_text("0")
    expect(page.get_by_role("heading", name="Missed deadlines")).to_be_hidden()
    report_missed_deadlines(page, 3)
    expect(page.get_by_role("heading", name="Missed deadlines")).to_be_visible()
    assert get_statistic(page, "Missed deadlines").inner_text() == str(3 * len(agent.history()))
    page.unroute_all(behavior="ignoreErrors")
