import csv
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from scipy import stats

import recovery
import watchlearn
from helpers import ROOT, run_cli
from watchlearn.models.bandit_fits import is_social
from watchlearn.models.bandits import BanditFitSpec
from watchlearn.models.results import RESULT
from watchlearn_server import jobs
from watchlearn_server.analysis.model_selection import compute_exceedance, select_models
from watchlearn_server.bandits.trials import Labels
from watchlearn_server.serialization.arrays import encode_arrays, encode_text

pytestmark = pytest.mark.system

RW, SHAPING = "rw softmax no-watching", "rw softmax value-shaping"
NAJAR_STEM = "rw+counterfactual softmax+perseveration"
RELEASED_RESULT = Path(__file__).with_name("fit-result-0.1.0.json")


def simulate_rows(model, count, design=recovery.TWO_ARMS, **settings):
    return recovery.simulate_participants(design, models=[model], count=count, **settings).rows()


def get_group(result, model):
    return next(fit for fit in result.group if fit.model == model)


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_exceedance_matches_sampling():
    counts = np.array([9.25, 0.25, 12.25, 3.25])
    winners = np.random.default_rng(0).dirichlet(counts, 200_000).argmax(axis=1)
    assert compute_exceedance(counts) == approx(np.bincount(winners) / len(winners), abs=0.004)
    assert compute_exceedance(np.array([500, 480.0]))[0] == approx(
        stats.beta.sf(0.5, 500, 480), abs=0.002
    )


def test_model_selection_counts_participants_and_protects_against_chance():
    decisive = np.array([[0, -50.0]] * 18 + [[-500.0, 0]] * 2)  # Summed evidence favours model 1.
    frequencies, _, protected = select_models(decisive).compute_support()
    assert (frequencies[0], protected[0] > 0.99) == (approx(18.5 / 21), True)
    split = select_models(np.array([[0, -50.0]] * 12 + [[-50.0, 0]] * 8))
    marginal = np.exp(stats.betabinom.logpmf(12, 20, 0.5, 0.5) - stats.binom.logpmf(12, 20, 0.5))
    assert split.omnibus_risk == approx(1 / (1 + marginal))


def test_learners_who_ignore_a_random_demonstrator_are_not_called_social():
    rows, rng = simulate_rows(RW, 20), random.Random(0)
    for row in rows:
        row["arm"] = row["arm"] if row["who"] == "self" else rng.randrange(2)
    models = ["ucb naive", RW]
    result = recovery.fit_rows(rows, models=models, hierarchical=False, columns={"condition": []})
    assert not is_social(result.group[0].model)
    assert sum(is_social(fit.best) for fit in result.participants) <= 2
    assert result.selection[0].nested == {}  # No social model nests the best one.
    assert get_group(result, "ucb naive").bic > get_group(result, "ucb no-watching").bic
    for fit in result.participants:
        assert (
            fit.models["ucb naive"].log_likelihood >= fit.models["ucb no-watching"].log_likelihood
        )


@pytest.mark.long
@pytest.mark.parametrize(("model", "solvers"), [(RW, ["ucb"]), ("kalman thompson", None)])
def test_asocial_learners_from_an_unfitted_model_are_not_called_social(model, solvers):
    result = recovery.fit_rows(
        simulate_rows(model, 20), solvers=solvers, hierarchical=False, columns={"condition": []}
    )
    assert not is_social(result.group[0].model)
    assert sum(is_social(fit.best) for fit in result.participants) <= 2
    for selection in result.selection:
        assert selection.social_rules["no-watching"].protected_exceedance > 0.5
        assert all(s.frequency < 0.5 for name, s in selection.nested.items() if is_social(name))


def test_a_guesser_is_flagged_and_does_not_drive_the_group():
    rows = simulate_rows("thompson naive", 5, parameters={"social_weight": 0.2, "lapse": 0.05})
    rows += [row | {"participant": "guesser"} for row in simulate_rows("random", 1)]
    result = recovery.fit_rows(rows, models=["thompson naive"], columns={"condition": []})
    guesser, *learners = (fit.models["thompson naive"] for fit in result.participants)
    assert guesser.unidentified == ["social_weight"]
    group = get_group(result, "thompson naive")
    assert group.social_weight.value == approx(np.mean([fit.social_weight for fit in learners]))
    assert group.unidentified == {"lapse": 0, "social_weight": 1}
    for estimate in group.social_weight, group.population["social_weight"].median:
        assert estimate.value == approx(0.2, abs=0.1)
        assert 0 <= estimate.low < estimate.high < 1
    assert 0 <= group.lapse.low < group.lapse.high <= 1


@pytest.mark.parametrize("is_paired", [True, False])
def test_every_social_model_has_the_contrast(is_paired):
    rows = []
    for condition, weight in ("high", 0.5), ("low", 0.05):
        for row in simulate_rows(SHAPING, 6, repeats=3, parameters={"social_weight": weight}):
            participant = row["participant"] + condition * (not is_paired)
            rows.append(
                row | {"participant": participant, "session": condition, "condition": condition}
            )
    models = [SHAPING, "rw softmax decision-biasing"]
    result = recovery.fit_rows(rows, models=models, hierarchical=False)
    for model in models:
        (contrast,) = [
            c for c in get_group(result, model).contrasts if c.parameter == "social_weight"
        ]
        assert (contrast.a, contrast.b, contrast.is_paired) == ("high", "low", is_paired)
        assert (contrast.difference.low if model == SHAPING else contrast.difference.value) > 0
    for selection in result.selection:
        assert set(selection.nested) == {RW, *models}
    high = next(each for each in result.selection if each.condition == "high")
    assert high.nested[SHAPING].exceedance > 0.95
    table = next(table for table in result.tables() if table.title.startswith("Contrasts"))
    assert {row[0] for row in table.rows if row[1] == "social_weight"} == set(models)


def test_points_fit_in_any_units_and_export_their_trialwise_values():
    design = {"arms": 3, "pulls": 80, "blocks": ["play"]}
    rows = simulate_rows("kalman softmax", 2, design, repeats=1, drift=0.03, reward_sd=4)
    rows = [row | {"forced": int(row["trial"] <= 3)} for row in rows]
    result = recovery.fit_rows(rows, hierarchical=False)
    rescaled = recovery.fit_rows(
        [row | {"reward": row["reward"] * 10 - 300} for row in rows], hierarchical=False
    )
    assert [fit.bic for fit in rescaled.group] == approx([fit.bic for fit in result.group], abs=0.1)
    best, exported = result.group[0], result.trial_rows()
    assert best.held_out_log_likelihood > get_group(result, "random").held_out_log_likelihood + 10
    assert [row["row"] for row in exported] == list(range(2, 162))
    scored = [row["log_likelihood"] for row in exported if row["log_likelihood"] is not None]
    fits = [participant.models[best.model] for participant in result.participants]
    assert (len(scored), sum(scored)) == (154, approx(sum(fit.log_likelihood for fit in fits)))
    assert all(fit.held_out_log_likelihood < fit.log_likelihood for fit in fits)
    for row in exported:
        assert row["prediction_error"] == approx(
            row["reward"] - row[f"value_{row['arm']}"], abs=1e-6
        )


def test_observed_statistics_and_missed_trials():
    choices = [("other", 1, ""), ("self", 1, 1), ("self", "", ""), ("self", 1, 0), ("self", 2, 1)]
    rows = [
        dict(zip(("participant", "who", "arm", "reward"), ("p", *c), strict=True)) for c in choices
    ]
    (fit,) = recovery.fit_rows(rows, models=[RW]).participants
    assert (fit.missed, fit.models[RW].trials) == (1, 3)
    assert dict(fit.observed) == approx(
        {"reward_rate": 2 / 3, "switch_rate": 0.5, "copy_rate": 2 / 3}
    )


@pytest.mark.long
def test_hierarchical_intervals_cover_the_truth():
    assert 0.9 <= np.mean([recovery.list_coverage(24, seed) for seed in range(3)]) <= 0.99


@pytest.mark.long
def test_fit_recovers_the_papers_models_and_parameters():
    models = [
        f"{solver} {social}"
        for solver in ("thompson", "ucb")
        for social in ("naive", "choice-only")
    ]
    simulation = recovery.simulate_participants(
        recovery.FOUR_ARMS, models=models, count=3, repeats=20
    )
    result = recovery.fit_rows(
        simulation.rows(), models=models, hierarchical=False, columns={"condition": []}
    )
    pairs = list(zip(simulation.participants, result.participants, strict=True))
    assert np.mean([fit.best == truth.model for truth, fit in pairs]) >= 0.7
    for name, min_r in ("lapse", 0.8), ("social_weight", 0.7):
        values = [(t.parameters[name], fit.models[t.model].parameters[name]) for t, fit in pairs]
        assert np.corrcoef(values, rowvar=False)[0, 1] > min_r
    for truth, fit in pairs:
        simulated = fit.models[truth.model].simulated
        assert simulated.switch_rate == approx(fit.observed.switch_rate, abs=0.1)


@pytest.mark.long
def test_recover_command_with_a_users_model():
    shutil.copy(ROOT / "examples/extending/copying_model.py", ".")
    ranges = {"sensitivity": [0.2, 2], "social_weight": [1, 3]}
    participants = recovery.SCHEDULE | {"parameters": ranges}
    spec = {"kind": "bandit", "design": recovery.TWO_ARMS, "participants": participants}
    Path("design.json").write_text(json.dumps(spec))
    options = "--models=lab/copier", "--env-module=copying_model"
    assert "Power" in run_cli("recover", "design.json", "--count=10", "--out=out", *options).stdout
    copier = RESULT.validate_json(Path("out/result.json").read_text()).recovery.models["lab/copier"]
    assert copier.best_counts == {"random": 0, "lab/copier no-watching": 0, "lab/copier": 10}
    assert min(parameter.r for parameter in copier.parameters.values()) > 0.7
    assert copier.power[20] == 1
    assert Path("out/recovery.png").exists()
    fit = RESULT.validate_json(run_cli("fit", "out/trials.csv", "--json", *options).stdout)
    for truth, fitted in zip(read_csv("out/participants.csv"), fit.participants, strict=True):
        assert fitted.best == truth["best"]


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"parameters": {"learning_rat": 0.1}}, "did you mean learning_rate"),
        ({"parameters": {"learning_rate": [0.5, 2]}}, "from 0 to 1"),
        ({"count": 10_000, "repeats": 1000}, "the limit is 2,000,000"),
    ],
)
def test_invalid_simulation_is_refused(settings, expected_message):
    with pytest.raises(watchlearn.InvalidInput, match=expected_message):
        recovery.simulate_participants(recovery.TWO_ARMS, models=[RW], **settings)


def test_local_fit_equals_remote_fit_of_shuffled_rows(service):
    header, *rows = (ROOT / "examples" / "trials.csv").read_text().splitlines()
    random.Random(0).shuffle(rows)
    Path("shuffled.csv").write_text("\n".join([header, *rows]))
    options = [f"--models={SHAPING},thompson naive"]
    local = json.loads(run_cli("fit", ROOT / "examples" / "trials.csv", "--json", *options).stdout)
    remote = run_cli("fit", "shuffled.csv", "--out=out", *options, env=service.environment)
    assert "By condition" in remote.stdout
    assert json.loads(Path("out/result.json").read_text())["participants"] == local["participants"]
    expected_files = {"fits.csv", "conditions.csv", "models.png", "trialwise.csv", "selection.csv"}
    assert expected_files <= {file.name for file in Path("out").iterdir()}


@pytest.mark.long
def test_figure_3a_of_najar_and_others_is_reproduced():
    table = ROOT.parent / "shared" / "samples" / "najar2020_task1.csv"
    if not table.exists():
        pytest.skip("the third-party sample file is not available")
    rules = "value-shaping", "decision-biasing", "model-based"
    options = "--arm=cgb", "--condition=condition.demskill"
    result = RESULT.validate_json(
        run_cli("fit", table, *options, "--no-hierarchical", "--json").stdout
    )
    assert len(result.participants) == 24
    assert get_group(result, "random").bic_behind.low > 50
    assert set(result.group[0].conditions) == {"private", "skilled.dem", "unskilled.dem"}
    by_condition = {
        each.condition: each.nested for each in result.selection if each.criterion == "aic"
    }
    for condition, winner, published in [
        ("skilled.dem", "value-shaping", [0.001, 0.9, 0.099, 0.001]),
        ("unskilled.dem", "no-watching", [0.999, 0, 0, 0]),
    ]:
        support = {
            rule: by_condition[condition][f"{NAJAR_STEM} {rule}"]
            for rule in ("no-watching", *rules)
        }
        assert [each.frequency for each in support.values()] == approx(published, abs=0.15)
        assert support[winner].exceedance > 0.95


def test_a_released_result_opens_and_renders():
    stored = json.loads(RELEASED_RESULT.read_text())
    result = RESULT.validate_python(stored)
    assert [fit.model for fit in result.group] == [fit["model"] for fit in stored["group"]]
    watchlearn.save_report(result, "report")
    (row,) = [row for row in read_csv("report/fits.csv")[:4] if row["model"] == "ucb naive"]
    expected = stored["participants"][0]["models"]["ucb naive"]
    assert float(row["social_weight"]) == expected["social_weight"]
    assert (
        str(get_group(result, "ucb naive").social_weight) in Path("report/report.html").read_text()
    )


def test_a_job_that_the_release_queued_finishes():
    arrays = {name: np.zeros(3, np.int64) for name in ("participants", "bandits", "conditions")}
    arrays |= {
        "choosers": np.full(3, -1),
        "arms": np.array([0, 1, 0]),
        "rewards": np.array([1, -1, 0]),
    }
    labels = Labels(participants=["p"], conditions=[""], arms=["a", "b"]).model_dump_json()
    inputs = {"trials": encode_arrays(arrays | {"labels": encode_text(labels)})}
    plan = jobs.create_plan(BanditFitSpec(trials="", solvers=["thompson"]), inputs)
    shard = plan.open(0, {})
    list(shard.run_in_chunks())
    (fit,) = plan.summarize([shard.get_output().data]).participants
    assert (plan.shards, fit.observed.reward_rate) == (1, 0.5)
    assert list(fit.models) == ["random", "thompson no-watching"]
