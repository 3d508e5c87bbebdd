import csv
import json
import re
from pathlib import Path

import pytest

import watchlearn
from helpers import SMALL, run_cli
from watchlearn.models.statistics import Estimate
from watchlearn.output_directory import OUTPUT_NAMES
from watchlearn_server.analysis.report import render_report
from watchlearn_server.reproductions import sldrl, verdicts
from watchlearn_server.reproductions.sldrl.claims import CLAIMS, compare_scores


def read_rows(file):
    return list(csv.DictReader(Path(file).read_text(encoding="utf-8").splitlines()))


def test_a_report_is_one_page_with_its_figures_and_numbers_beside_it():
    result = watchlearn.run(SMALL)
    page = watchlearn.save_report(result, "report").read_text()
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="(.*?)"', page))
    assert (page.count("<figure>"), "cost it no steps" in page) == (3, True)
    assert {file.name for file in Path("report").iterdir()} == {
        *(f"{figure}.{form}" for figure in ("curves", "social", "map") for form in ("svg", "png")),
        *(f"{table}.csv" for table in ("scores", "runs", "curves", "comparisons", "tests")),
        "report.html",
        "spec.yaml",
        "resolved-spec.yaml",
    }
    scores = [
        float(r["score"])
        for r in read_rows("report/scores.csv")
        if (r["agent"], r["seed"]) == ("bc", "1")
    ]
    assert scores == result.agents["bc"].runs[1].scores
    assert f"numba {result.versions['numba']}" in Path("report/spec.yaml").read_text()
    sketch = result.agents["sldrl"].sketch
    assert (sketch.path[0], sketch.target, len(sketch.behaviours)) == ((0, 0), (2, 9), 10)


def test_every_report_file_name_is_checked_when_a_directory_is_claimed():
    result = watchlearn.run(SMALL | {"agents": ["trust", "sldrl"]})
    assert set(render_report(result)) <= OUTPUT_NAMES


def test_save_report_never_overwrites_a_file():
    result = watchlearn.run(SMALL | {"seeds": 1, "agents": ["dqn"]})
    Path("out").mkdir()
    Path("out/spec.yaml").write_text("# mine")
    page = watchlearn.save_report(result, "out")
    assert Path("out/spec.yaml").read_text() == "# mine"
    assert set(Path("out").iterdir()) == {Path("out/spec.yaml"), page.parent}
    assert watchlearn.save_report(result, page.parent) == page
    assert watchlearn.load_spec(page.parent / "resolved-spec.yaml") == result.spec


def test_unicode_line_separators_survive_in_the_saved_spec():
    name = "a\u2028b \u2029 c"
    result = watchlearn.run(SMALL | {"name": name, "seeds": 1, "agents": {name: {}}})
    spec = watchlearn.load_spec(watchlearn.save_report(result, "out").parent / "spec.yaml")
    assert (spec.name, list(spec.agents)) == (name, [name])


def test_users_names_stay_text():
    names = ["<script>", "=1+1", r"$\bad{$", "_hidden"]
    spec = SMALL | {"name": "<b>", "steps": 200, "agents": {name: {} for name in names}}
    page = watchlearn.save_report(watchlearn.run(spec), ".").read_text()
    assert "<script>" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;" in page
    assert {row["agent"] for row in read_rows("runs.csv")} == {"<script>", "'=1+1", *names[2:]}
    assert "_hidden" in Path("curves.svg").read_text()


def test_reports_of_diverged_and_evaluate_jobs():
    agents = {"sldrl": {"learning_rate": 1e30}, "dqn": {}}
    trained = watchlearn.run(SMALL | {"seeds": 1, "eval": {"every": 1500}, "agents": agents})
    assert "From where it diverged" in watchlearn.save_report(trained, "a").read_text()
    evaluation = {"kind": "evaluate", "agent": trained.saved("dqn", 0), "record": True}
    evaluated = watchlearn.run(evaluation)
    watchlearn.save_report(evaluated, "b")
    assert [int(row["action"]) for row in read_rows("b/steps.csv")] == evaluated.episodes[0].actions


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (1, 2, ["holds", "contradicted", "holds"]),
        (-1, 2, ["not shown", "holds", "not shown"]),
        (-2, -1, ["contradicted", "contradicted", "contradicted"]),
    ],
)
def test_verdicts(low, high, expected):
    rules = verdicts.judge_positive, verdicts.judge_no_difference, verdicts.make_range_rule(0, 5)
    assert [rule(low, high) for rule in rules] == expected


def test_an_effect_is_the_paired_lead_within_its_window():
    result = watchlearn.run(SMALL | {"eval": {"every": 500}})
    for name, scores in {"sldrl": [40, 10, 12], "dqn": [9, 20, 30]}.items():
        for run in result.agents[name].runs:
            run.scores = scores
    outcome = verdicts.Claim("", "", compare_scores("x/sldrl", "dqn", (1000, 1500))).judge(
        {"x": result}
    )
    assert (outcome.effect, outcome.verdict) == (Estimate(value=14, low=14, high=14), "holds")


def test_another_reading_changes_only_the_agents_that_have_its_setting():
    agents = sldrl.load_experiment_spec(
        "expert", interpretation=sldrl.ALTERNATIVE_INTERPRETATIONS["watch-1"]
    ).agents
    assert (list(agents), agents["sldrl"].watch_steps) == (["dqn", "bc", "sldrl"], 1)


@pytest.mark.long
def test_the_quick_reproduction_judges_every_claim_on_a_service(service):
    process = run_cli(
        "reproduce", "sldrl", "--quick", "--json", "--out=out", env=service.environment
    )
    claims = json.loads(process.stdout)["claims"]
    assert [claim["claim"] for claim in claims] == [claim.text for claim in CLAIMS]
    assert all(c["effect"]["low"] <= c["effect"]["value"] <= c["effect"]["high"] for c in claims)
    assert [row["verdict"] for row in read_rows("out/claims.csv")] == [c["verdict"] for c in claims]
    assert Path("out/report.html").read_text().count("<figure>") == 4
    assert watchlearn.load_spec("out/noise/spec.yaml").agents["noise-20"].teachers[0].noise == 0.2
