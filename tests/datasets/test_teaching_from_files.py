import json
from pathlib import Path

import gymnasium
import pytest

import watchlearn
from helpers import ROOT, get_runs, run_cli

SAMPLE = ROOT.parent / "shared" / "samples" / "imitation_cartpole.npz"


@pytest.fixture
def demos():
    return watchlearn.record(
        gymnasium.make("CartPole-v1"),
        lambda s: int(s[2] + 0.3 * s[3] + 0.03 * s[0] + 0.08 * s[1] > 0),
        5,
    )


def test_a_dataset_is_uploaded_inspected_downloaded_and_deleted(client, service, demos):
    client.datasets.upload(demos, "=pole")
    with pytest.raises(watchlearn.Conflict, match="already"):
        client.datasets.upload(demos, "=pole")
    summary = client.datasets.get("=pole")
    assert (summary.steps, summary.episodes, summary.mean_return) == (2500, 5, 500)
    assert sum(summary.action_counts.values()) == 2500
    for file in "copy.csv", "copy.npz":
        client.datasets.download("=pole", file)
        uploaded = json.loads(
            run_cli("datasets", "upload", file, "--json", env=service.environment).stdout
        )
        downloaded = client.datasets.download(uploaded["id"], "downloaded.csv")
        assert downloaded.read_text() == Path("copy.csv").read_text()
    with pytest.raises(watchlearn.Conflict, match="cannot grow"):
        client.datasets.demonstrate("=pole", 4, 2)
    client.datasets.delete("=pole")
    assert "=pole" not in [each.id for each in client.datasets.list()]


def test_a_path_teaches_the_same_in_process_and_on_a_service(client, demos, tmp_path):
    (tmp_path / "specs").mkdir()
    demos.path.rename(tmp_path / "specs" / "demos.npz")
    spec = {
        "env": "cartpole",
        "steps": 1200,
        "teachers": [{"kind": "dataset", "path": "demos.npz"}],
    }
    (file := tmp_path / "specs" / "spec.json").write_text(
        json.dumps(spec | {"agents": ["bc", "trust"]})
    )
    assert [r[0].scores for r in get_runs(watchlearn.run(file)).values()] == [
        r[0].scores for r in get_runs(client.submit(file).wait()).values()
    ]


def test_a_dataset_that_does_not_fit_is_refused_at_submission(client, demos):
    with pytest.raises(
        watchlearn.InvalidInput, match=r"teachers\.0\.id: .* 4 inputs, but here there are 2"
    ):
        client.submit({"env": "foraging", "steps": 10, "teachers": [demos]})
    Path("odd.csv").write_text("obs_0,obs_1,obs_2,obs_3,action\n0,0,0,0,1\n0,0,0,0,2\n")
    with pytest.raises(watchlearn.InvalidInput, match="at step 2, action 2 is not one of 0 to 1"):
        watchlearn.run({"env": "cartpole", "steps": 10, "teachers": [Path("odd.csv")]})


def test_logs_alone_train_a_clone_that_can_drive(client, demos):
    result = client.submit({"teachers": [demos], "steps": 1500, "seeds": 2}).wait()
    assert result.metric == "agreement"
    assert 0.9 < result.agents["bc"].summary.final.value < 1
    assert (
        client.submit({"kind": "evaluate", "agent": result.saved("bc", 0), "env": "cartpole"})
        .wait()
        .score.value
        > 450
    )
    noise = watchlearn.record(
        env := gymnasium.make("CartPole-v1"), lambda _: env.np_random.integers(2), 30
    )
    assert watchlearn.run({"teachers": [noise]}).agents["bc"].summary.final.value < 0.65


@pytest.mark.skipif(not SAMPLE.exists(), reason="the sample is not part of the project")
def test_clone_of_the_imitation_sample_keeps_its_score_under_reinforcement_learning():
    spec = {
        "env": "cartpole",
        "steps": 48_000,
        "seeds": 3,
        "teachers": [SAMPLE],
        "eval": {"every": 4000},
    }
    curve = watchlearn.run(spec | {"agents": ["bc"]}).agents["bc"].summary.mean.value
    assert min(curve[3:]) >= 450


def test_upload_returns_and_logs_how_the_file_was_read(client, caplog):
    Path("log.csv").write_text("obs,obs_next,action\n0,1,0\n1,2,1\n")
    first, repeat = (client.datasets.upload("log.csv") for _ in range(2))
    assert first.import_report.unused_columns == {"obs_next": "next observation"}
    assert repeat == first
    assert client.datasets.get(first.id).import_report == first.import_report
    assert "left out (next observation): obs_next" in caplog.text
