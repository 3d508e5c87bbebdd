import contextlib
import csv
from pathlib import Path

import gymnasium
import pytest

from learning.corrections import balance_pole, override_cartpole, run_episode

NODE_MODULES = Path(__file__).with_name("node_modules")
KEY_NAMES = {"<": "ArrowLeft", ">": "ArrowRight", ".": " "}
MAX_TAB_COUNT = 300


def skip_without_node_package(name):
    reason = f"{name} is missing; run `npm install` in tests/dashboard"
    return pytest.mark.skipif(not (NODE_MODULES / name).exists(), reason=reason)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def tab_to(page, locator):
    """Press Tab until `locator` has the focus."""
    locator.wait_for()
    for _ in range(MAX_TAB_COUNT):
        if locator.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"Tab does not reach {locator}")


def activate(page, role, name):
    tab_to(page, page.get_by_role(role, name=name, exact=True))
    page.keyboard.press("Enter")


def press_keys(page, keys):
    for key in keys:
        page.keyboard.press(KEY_NAMES[key])


def read_trials(client, study):
    return list(csv.DictReader(client.studies.download(study, "t.csv").read_text().splitlines()))


@contextlib.contextmanager
def open_page(browser, **options):
    """A page in a new context. A script error or a request to another host fails the test."""
    with browser.new_context(**options) as context:
        context.set_default_timeout(90_000)
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.on(
            "request",
            lambda request: (
                request.url.startswith(("http://127.0.0.1:", "blob:", "data:"))
                or errors.append(request.url)
            ),
        )
        page.on(
            "dialog",
            lambda dialog: dialog.accept() if dialog.type == "confirm" else errors.append(dialog),
        )
        yield page
    assert errors == []


def drop_first_reply(page, url_pattern):
    """The first POST to `url_pattern` reaches the service, and its reply is lost."""
    dropped_requests = []

    def handle_route(route):
        if route.request.method != "POST" or dropped_requests:
            return route.continue_()
        dropped_requests.append(route.fetch())
        return route.abort()

    page.route(url_pattern, handle_route)


def write_operator_log(path):
    """CartPole-v1 episodes. `ada` has the even ids, and balances; `bob` always pushes left."""
    env, rows = gymnasium.make("CartPole-v1", max_episode_steps=200), []
    for episode, (name, policy) in enumerate([("ada", balance_pole), ("bob", lambda _: 0)] * 4):
        observation, is_done = env.reset(seed=episode)[0], False
        while not is_done:
            action = int(policy(observation))
            rows.append([100 + episode, name, *observation, action])
            observation, _, terminated, truncated, _ = env.step(action)
            is_done = terminated or truncated
    header = ["episode", "driver", "obs_0", "obs_1", "obs_2", "obs_3", "action"]
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def drive_with_operator(agent, episode_count):
    env = gymnasium.make("CartPole-v1")
    with agent.connect() as control:
        for seed in range(episode_count):
            run_episode(env, control, override_cartpole, seed)


def report_missed_deadlines(page, count):
    """The page receives `count` as `missed_deadlines` of each entry. None removes the field."""

    def handle_route(route):
        entries = [entry | {"missed_deadlines": count} for entry in route.fetch().json()]
        for entry in entries if count is None else ():
            del entry["missed_deadlines"]
        route.fulfill(json=entries)

    page.route("**/history", handle_route)
