"""Studies through the SDK and the HTTP API, with no browser."""

import contextlib
import csv
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import watchlearn
from study_load import run_load
from watchlearn.models.studies import JoinRequest, Move, NewStudy
from watchlearn_server.bandits.enrollment import EnrolledPlayer
from watchlearn_server.bandits.players import Player
from watchlearn_server.bandits.study_export import generate_trial_csv
from watchlearn_server.store import studies as study_store

SHORT = {"design": {"arms": 3, "pulls": 2, "blocks": ["play"]}, "repeats": 1}
COLUMNS = (
    "participant,bandit,trial,who,arm,reward,condition,game,arm_chance,time,finished,arm_count"
)
QUESTIONS = [{"text": "A gem is", "options": ["a miss", "a mineral"], "answer": "a mineral"}]


@pytest.fixture
def create_study(client):
    """Returns a function that gives a new study's id, and an HTTP client with its link."""
    with contextlib.ExitStack() as stack:

        def create(**settings):
            study = client.studies.create("Study", **SHORT | settings).id
            headers = {"Authorization": f"Bearer {client.studies.link(study).split('#')[1]}"}
            http = httpx.Client(base_url=f"{client.url}/v1/play", headers=headers, timeout=120)
            return study, stack.enter_context(http)

        yield create


def get_invitation(http, **headers):
    return http.get(str(http.base_url).rstrip("/"), headers=headers).json()


def join(http, **request):
    return http.post("/players", json=request).raise_for_status().json()


def finish_game(http, scene, **move):
    for step in range(scene["steps"]):
        response = http.post(
            f"/players/{scene['player']}/moves", json={"step": step, "arm": 1} | move
        )
    return response.raise_for_status().json()


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_external_ids_are_not_stored_by_default(client, create_study):
    study, http = create_study()
    scene = finish_game(http, join(http, parameters={"PROLIFIC_PID": "abc"}))
    assert scene["ending"] == {"code": scene["player"], "url": None, "debrief": ""}
    assert client.studies.download(study, "a.csv").read_text().splitlines()[0] == COLUMNS
    assert [player.parameters for player in client.studies.list_players(study)] == [{}]


def test_a_platform_participant_is_recorded_once_and_paid(client, create_study):
    study, http = create_study(
        design={"arms": [{"arms": 3, "low": 1}], "pulls": 2, "blocks": ["play"]},
        recorded_parameters=["pid", "session"],
        consent="Do you agree?",
        bonus_per_mineral=0.15,
        completion_code="DONE",
        completion_url="http://127.0.0.1/done?id={pid}",
    )
    parameters = {"pid": "=a&b", "session": "s", "other": "x"}
    for request, field in [
        ({"parameters": parameters}, "consent"),
        ({"consent": True}, "parameters.pid"),
        ({"consent": True, "parameters": {"pid": "{{%PROLIFIC_PID%}}"}}, "parameters.pid"),
    ]:
        assert http.post("/players", json=request).json()["problems"][0]["field"] == field
    scene = join(http, parameters=parameters, consent=True, key="a" * 16)
    assert (scene["ending"], "DONE" in str(get_invitation(http))) == (None, False)
    client.studies.close(study)
    assert join(http, parameters=parameters, key="b" * 16)["player"] == scene["player"]
    ending = finish_game(http, scene, reaction_ms=321)["ending"]
    assert (ending["code"], ending["url"]) == ("DONE", "http://127.0.0.1/done?id=%3Da%26b")
    trials = client.studies.download(study, "trials.csv").read_text().splitlines()
    assert trials[0] == f"{COLUMNS},reaction_ms,link_pid,link_session"
    assert [line.split(",")[-3:] for line in trials[1:]] == [["321", "'=a&b", "s"]] * 2
    (row,) = read_rows(client.studies.download_players(study, "players.csv"))
    assert (row["state"], row["score"], row["bonus"]) == ("finished", "2", "0.30")
    assert row["consented"] == row["joined"] != ""


def test_a_repeated_decline_is_counted_once(client, create_study):
    study, http = create_study(consent="Do you agree?", decline_url="http://127.0.0.1/no")
    urls = {http.post("/declines", json={"key": key * 16}).json()["url"] for key in "aab"}
    info = client.studies.get(study)
    assert (urls, info.declined, info.players) == ({"http://127.0.0.1/no"}, 2, 0)


@pytest.mark.parametrize(("last_answer", "state"), [(1, "playing"), (0, "screened_out")])
def test_the_comprehension_check_gates_the_game(client, create_study, last_answer, state):
    study, http = create_study(questions=QUESTIONS, completion_code="DONE")
    assert get_invitation(http)["questions"] == [
        {"text": "A gem is", "options": ["a miss", "a mineral"]}
    ]
    path = f"/players/{join(http)['player']}"
    for _ in range(3):
        scene = http.post(f"{path}/answers", json={"attempt": 0, "answers": [0]}).json()
    assert (scene["state"], scene["attempts_left"]) == ("checking", 1)
    assert http.post(f"{path}/moves", json={"step": 0, "arm": 0}).status_code == 409
    response = http.post(f"{path}/answers", json={"attempt": 1, "answers": [last_answer]})
    assert (response.json()["state"], "DONE" in response.text) == (state, False)
    assert http.post(f"{path}/answers", json={"attempt": 2, "answers": [1]}).status_code == 409
    move = http.post(f"{path}/moves", json={"step": 0, "arm": 0})
    assert move.is_success == (state == "playing")
    assert client.studies.get(study).screened_out == (state == "screened_out")


def test_groups_stay_balanced_under_concurrent_joins_and_removals(client, create_study):
    groups = {"a": {}, "b": {"design": {"pulls": 3}, "instructions": "Three shots."}, "c": {}}
    study, http = create_study(groups=groups)
    with ThreadPoolExecutor(12) as executor:
        scenes = list(executor.map(lambda i: join(http, key=f"{i // 2:016}"), range(24)))
    kinds = Counter((scene["arms"], scene["pulls"], scene["instructions"]) for scene in scenes)
    assert kinds == {(3, 2, ""): 16, (3, 3, "Three shots."): 8}
    assert client.studies.get(study).group_sizes == {"a": 4, "b": 4, "c": 4}
    first, second, *_ = (p.id for p in client.studies.list_players(study, 5) if p.group == "b")
    client.studies.exclude_player(study, first)
    client.studies.erase_player(study, second)
    assert [join(http)["pulls"] for _ in range(2)] == [3, 3]
    assert len({player.id for player in client.studies.list_players(study, 5)}) == 13


def test_excluded_and_erased_players_leave_the_csv(client, create_study):
    study, http = create_study(recorded_parameters=["pid"])
    ids = {pid: finish_game(http, join(http, parameters={"pid": pid}))["player"] for pid in "abc"}

    def list_exported_ids():
        return {row["link_pid"] for row in read_rows(client.studies.download(study, "a.csv"))}

    client.studies.exclude_player(study, ids["a"])
    client.studies.erase_player(study, ids["b"])
    info = client.studies.get(study)
    assert (list_exported_ids(), info.players, info.finished, info.excluded) == ({"c"}, 2, 2, 1)
    client.studies.exclude_player(study, ids["a"], excluded=False)
    assert list_exported_ids() == {"a", "c"}
    assert http.get(f"/players/{ids['b']}").status_code == 404
    assert join(http, parameters={"pid": "b"})["step"] == 0


def test_an_invalid_link_says_what_happened(client, create_study):
    study, http = create_study()
    assert "incomplete" in get_invitation(http, Authorization="Bearer wl_")["message"]
    client.studies.revoke_links(study)
    assert "withdrawn" in get_invitation(http)["message"]
    client.studies.delete(study)
    assert "has ended" in get_invitation(http)["message"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"completion_url": "javascript:alert(1)"}, "https://"),
        ({"completion_url": "http://127.0.0.1/{pid}"}, "placeholders are player"),
        ({"completion_url": "http://{player}/"}, "host name"),
        ({"recorded_parameters": ["a b"]}, "PROLIFIC_PID"),
        ({"questions": [QUESTIONS[0] | {"answer": "a gem"}]}, "one of the options"),
        ({"groups": {"a": {"design": {"arms": 3}}}}, "group 'a' has 3 arms"),
        ({"groups": {"a": {"design": {"pulls": 1000}}}}, "5,000 at most"),
    ],
)
def test_invalid_settings_are_refused(client, settings, message):
    with pytest.raises(watchlearn.InvalidInput, match=message):
        client.studies.create("Study", **settings)


def add_player(store):
    settings = store.studies.get_settings("s")
    return store.studies.add_player("s", [EnrolledPlayer.create(settings, JoinRequest(), None)]).id


def take_shot(store, player):
    store.studies.update_player("s", player, lambda state: state.apply_move(Move(step=0, arm=0)))


def test_idle_joins_expire_and_cannot_fill_a_study(store, monkeypatch):
    monkeypatch.setattr(study_store, "MAX_PLAYERS", 3)
    store.studies.create("s", NewStudy(name="s", **SHORT))
    take_shot(store, active := add_player(store))
    newest = [add_player(store) for _ in range(10)][-1]
    assert {active, newest} < set(store.studies.list_player_ids("s"))
    assert store.studies.get_info("s").players == 3
    monkeypatch.setattr(study_store, "MAX_PLAYERS", 4)
    monkeypatch.setattr(study_store, "IDLE_TIMEOUT_SECONDS", -1)
    newest = add_player(store)
    assert set(store.studies.list_player_ids("s")) == {active, newest}
    monkeypatch.setattr(study_store, "MAX_PLAYERS", 2)
    take_shot(store, newest)
    with pytest.raises(watchlearn.LimitExceeded):
        add_player(store)


def test_a_player_stored_without_enrollment_fields_can_go_on(store):
    settings = store.studies.create("s", NewStudy(name="s", **SHORT)).settings
    player = Player.create_for_study(settings)
    store.connection.call("hset", "wl:players|s", player.id, player.model_dump_json())
    take_shot(store, player.id)
    info = store.studies.get_player("s", player.id).get_info(settings)
    assert (info.state, info.step, info.joined) == ("playing", 1, None)


def test_a_backup_keeps_join_keys_and_counters(store, tmp_path):
    store.studies.create("s", NewStudy(name="s", **SHORT))
    player = store.studies.get_player("s", add_player(store))
    store.studies.record_decline("s", "key")
    info = store.studies.get_info("s")
    store.back_up(tmp_path / "backup.zip")
    store.studies.delete("s")
    store.restore(tmp_path / "backup.zip")
    assert store.studies.get_info("s") == info
    assert store.studies.find_player("s", player.join_digest) == player


def test_the_memory_of_an_export_does_not_grow_with_its_players():
    player = EnrolledPlayer.create(NewStudy(name="s", repeats=1), JoinRequest(), None)
    player.trials = [(0, 1, 0)] * 50

    def measure_peak_bytes(player_count):
        tracemalloc.start()
        try:
            chunks = generate_trial_csv([player] * player_count, True, True)
            assert sum(chunk.count(b"\n") for chunk in chunks) == 1 + 50 * player_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # tracemalloc counts every thread's allocations, so each peak is the lowest of five.
    many, few = (min(measure_peak_bytes(count) for _ in range(5)) for count in (20, 3))
    assert many < 1.5 * few


@pytest.mark.long
def test_200_concurrent_players_lose_no_shot(client):
    result = run_load(client, player_count=200, shot_count=8, mean_interval=0.1)
    assert (len(result.latencies), result.incomplete_player_count) == (1600, 0)
