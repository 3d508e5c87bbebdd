import re

import pytest

from helpers import ROOT
from watchlearn import ControlOptions, load_spec
from watchlearn.cli.arguments import create_parser
from watchlearn.models.agents import ALGORITHMS
from watchlearn.models.bandits import BanditAgentSettings, BanditFitSpec, BanditSpec, Codes, Design
from watchlearn.models.datasets import Columns, Layout
from watchlearn.models.specs import EvaluateSpec, Evaluation, TrainSpec
from watchlearn.models.studies import NewStudy
from watchlearn_server.environments import BUILT_IN

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    ("page", "models"),
    [
        ("spec", [TrainSpec, EvaluateSpec, Evaluation]),
        ("agents", [ALGORITHMS[name] for name in ("dqn", "sac", "ppo", "bc", "sldrl")]),
        ("datasets", [Layout, Columns]),
        ("studies", [NewStudy]),
        ("environments", [task.Options for task in BUILT_IN.values()]),
        ("bandits", [BanditSpec, Design, BanditFitSpec, Codes, BanditAgentSettings]),
        ("step-control", [ControlOptions]),
    ],
)
def test_every_field_is_documented(page, models):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    fields = {name for model in models for name in model.model_fields}
    assert {name for name in fields if not re.search(rf"[`.]{name}\b", text)} == set()


def test_every_setting_of_trust_and_every_command_is_documented():
    trust_fields = ALGORITHMS["trust"].model_fields.keys() - ALGORITHMS["dqn"].model_fields.keys()
    commands = re.findall(r"^    ([a-z-]+)", create_parser().format_help(), re.MULTILINE)
    assert len(commands) > 10
    for page, words in {"trust": trust_fields, "cli": commands}.items():
        text = (ROOT / "docs" / f"{page}.md").read_text()
        assert [word for word in words if f"`{word}" not in text] == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_specs_are_valid(page, tmp_path):
    text = page.read_text()
    links = re.findall(r"\]\((?!http|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
        assert anchor in list_anchors(page.parent / link if link else page), f"{link}#{anchor}"
    for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        (tmp_path / "spec.yaml").write_text(block)
        assert load_spec(tmp_path / "spec.yaml").kind
