"""Every view works by keyboard, passes axe-core, and fits a narrow screen."""

import gymnasium
import pytest
from browser_helpers import (
    MAX_TAB_COUNT,
    NODE_MODULES,
    activate,
    click_button,
    drive_with_operator,
    open_page,
    press_keys,
    report_missed_deadlines,
    skip_without_node_package,
    tab_to,
    write_operator_log,
)
from playwright.sync_api import expect

from helpers import SMALL, wait_until
from service_process import run_service

AXE_PATH = NODE_MODULES / "axe-core" / "axe.min.js"
FIND_VIOLATIONS_SCRIPT = """async () => (await axe.run({ iframes: false })).violations
  .filter(({ impact }) => ["serious", "critical"].includes(impact))
  .map(({ id, nodes }) => `${id}: ${nodes[0].html.slice(0, 150)}`)"""
# Records each element that gets the focus with a visible indicator.
RECORD_FOCUS_SCRIPT = """() => {
  window.initialFocus = document.activeElement;
  window.focusedElements = new Set();
  window.recordFocus = () => {
    const element = document.activeElement;
    const isRepeat = focusedElements.has(element) && element !== document.body;
    const hasIndicator = getComputedStyle(element).outlineStyle !== "none";
    if (hasIndicator || element.matches(".editor textarea")) focusedElements.add(element);
    return { isRepeat, isCollapsed: element.matches("details:not([open]) > summary") };
  };
}"""
# Arrow keys reach radio buttons, and replace the game's buttons.
FIND_UNREACHED_SCRIPT = """() => {
  initialFocus.focus();
  const isControl = (element) => element.onclick || element.matches(
    "a[href], button, input:not([type=radio]), select, textarea, summary");
  return [...document.querySelectorAll("body *")]
    .filter((element) => isControl(element) && element.checkVisibility() && !element.disabled)
    .filter((element) => !focusedElements.has(element) && !element.closest(".chart, #controls"))
    .map((element) => element.outerHTML.slice(0, 150));
}"""
FITS_WIDTH_SCRIPT = "() => document.documentElement.scrollWidth <= innerWidth"
LAYOUTS = [({"width": 1280, "height": 800}, "light"), ({"width": 390, "height": 760}, "dark")]
STUDY = {
    "design": {"pulls": 2, "blocks": ["play"]},
    "repeats": 1,
    "consent": "You may stop at any time.",
    "debrief": "We study how people learn from others.",
    "recorded_parameters": ["PROLIFIC_PID"],
    "questions": [{"text": "A gem is", "options": ["a miss", "a mineral"], "answer": "a mineral"}],
    "groups": {"seen": {}, "hidden": {"design": {"rewards_seen": False}}},
    "bonus_per_mineral": 0.05,
    "completion_url": "http://127.0.0.1/done",
}

pytestmark = [pytest.mark.long, skip_without_node_package("axe-core")]


def visit_routes(page, client, texts_by_route):
    for route, text in texts_by_route.items():
        page.goto(f"{client.url}/#/{route}")
        expect(page.locator("main")).to_contain_text(text)
        yield route


def visit_game(page, link):
    page.goto(link)
    page.get_by_role("button", name="I agree").wait_for()
    yield "consent"
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.get_by_label("Your participant id").wait_for()
    yield "welcome"
    page.keyboard.press("Tab")
    page.keyboard.type("5f3c9a\n")
    page.get_by_label("a mineral").wait_for()
    yield "check"
    for key in "Tab", "Tab", "ArrowDown", "Tab", "Enter":
        page.keyboard.press(key)
    page.get_by_role("button", name="Play").wait_for()
    yield "instructions"
    page.keyboard.press("Enter")
    press_keys(page, "<.")
    page.locator("#tank .hit, #tank .miss").wait_for()
    yield "game"
    press_keys(page, ".")
    page.locator("#notice code").wait_for()
    yield "ending"


def visit_policy_views(page, client):
    write_operator_log("log.csv")
    client.datasets.upload("log.csv", "log", columns={"group": "driver"})
    teachers = [{"kind": "dataset", "id": "log", "group_by": "driver"}]
    spec = {"env": "CartPole-v1", "steps": 1200, "teachers": teachers, "video": True}
    job = client.submit(spec | {"eval": {"every": 600, "episodes": 2}}).wait().job
    env = gymnasium.make("CartPole-v1")
    drive_with_operator(client.agents.create("robot", env.observation_space, env.action_space), 3)
    report_missed_deadlines(page, 2)
    views = {
        "datasets/log": "CartPole-v1",
        f"jobs/{job}": "Download them as CSV",
        "agents/robot": "took the fallback",
    }
    yield from visit_routes(page, client, views)
    page.goto(f"{client.url}/#/agents/{job}/trust/0")
    activate(page, "button", "Record a video")
    page.get_by_alt_text("An episode of").wait_for()
    activate(page, "button", "Play an episode")
    page.get_by_text("This episode scored").wait_for()
    yield "video and replay"


def visit_views(page, client):
    """Yield a name at each view: first with nothing stored, then with something of each kind."""
    page.goto(client.url)
    page.get_by_label("Token").wait_for()
    yield "sign-in"
    page.goto(client.dashboard_link())
    page.wait_for_url("**/#/jobs")
    empty_views = {
        "jobs": "No jobs yet",
        "agents": "A train job keeps",
        "datasets": "No datasets yet",
        "studies": "No studies yet",
        "teach": "A new agent",
        "jobs/deleted": "could not be loaded",
    }
    yield from (f"empty {route}" for route in visit_routes(page, client, empty_views))
    spec = SMALL | {"name": "Foraging", "agents": ["dqn", "trust"]}
    first, second = (client.submit(spec).wait().job for _ in range(2))
    study = client.studies.create("Pilot", **STUDY).id
    yield from visit_game(page, client.studies.link(study))
    page.goto(f"{client.url}/#/teach")
    page.get_by_label("Its name").fill("pupil")
    click_button(page, "Start teaching")
    click_button(page, "Right")
    page.get_by_role("button", name="Remove").wait_for()
    yield "lesson"
    views = {
        "jobs": "Foraging",
        "new": "Start the job",
        f"jobs/{first}": "Replay the training",
        f"compare/{first},{second}": "Latest mean",
        "agents": "Saved at step",
        f"agents/{first}/trust/0": "Saved at step",
        "agents/pupil": "Restore",
        "datasets": "pupil lessons",
        "datasets/pupil lessons": "Mean return",
        "studies": "Pilot",
        f"studies/{study}": "5f3c9a",
        "service": "Busy workers",
        f"report/{first}": "Download",
    }
    yield from visit_routes(page, client, views)
    yield from visit_policy_views(page, client)
    page.goto(f"{client.url}/docs")
    tab_to(page, page.locator(".opblock-summary-control").first)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Try it out").wait_for()
    yield "reference"


def find_unreachable_controls(page):
    """Tab once around the page, expanding each section, and return the controls that it missed."""
    page.evaluate(RECORD_FOCUS_SCRIPT)
    for _ in range(MAX_TAB_COUNT):
        page.keyboard.press("Tab")
        focus = page.evaluate("recordFocus()")
        if focus["isRepeat"]:
            break
        if focus["isCollapsed"]:
            page.keyboard.press("Enter")
    return page.evaluate(FIND_UNREACHED_SCRIPT)


def test_every_view_works_by_keyboard_passes_axe_and_fits(browser, tmp_path):
    findings = {}
    with run_service(tmp_path / "service", "--workers=1") as service, service.client() as client:
        with open_page(browser) as page:
            for view in visit_views(page, client):
                # Swagger UI has hundreds of tab stops, so `visit_views` tries only one.
                if view != "reference" and (controls := find_unreachable_controls(page)):
                    findings[view, "keyboard"] = controls
                if not page.evaluate("'axe' in window"):
                    page.evaluate(AXE_PATH.read_text())
                for size, color_scheme in LAYOUTS:
                    page.set_viewport_size(size)
                    page.emulate_media(color_scheme=color_scheme)
                    if violations := page.evaluate(FIND_VIOLATIONS_SCRIPT):
                        findings[view, color_scheme] = violations
                    wait_until(lambda: page.evaluate(FITS_WIDTH_SCRIPT))
    assert findings == {}
