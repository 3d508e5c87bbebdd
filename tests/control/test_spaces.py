"""Step control validates and converts observations and actions as their spaces require."""

import numpy as np
import pytest
from gymnasium import spaces
from probes import ONE_STEP, load_replay

import watchlearn
from watchlearn.models.spaces import as_spaces
from watchlearn.v1 import control_pb2 as wire

UTM_NORTHING = 5_400_000  # float32 has a resolution of 0.5 here.
FLOAT64_SPACE = spaces.Box(0, 10**7, (1,), np.float64)
TORQUE_SPACE = spaces.Box(-1, 1, (1,))
PIXEL_SPACES = {
    "image": spaces.Box(0, 255, (16, 16), np.uint8),
    "mixed": spaces.Tuple([spaces.Box(0, 255, (255,), np.uint8), spaces.Box(0, 1, (1,))]),
}


def open_raw_stream(call, stream_id, **role):
    """Returns a function that sends the next message."""
    assert not call(wire.Request(stream_id=stream_id, open=wire.Open(**role))).error.code
    sequence_numbers = iter(range(1, 100))
    return lambda **message: call(
        wire.Request(stream_id=stream_id, sequence=next(sequence_numbers), **message)
    )


def test_an_override_outside_the_bounds_of_binned_actions_is_refused(client, service, name):
    agent = client.agents.create(name, 1, TORQUE_SPACE, bins=3, algorithm="dqn", **ONE_STEP)
    with agent.connect() as control:
        control.reset([0])
        with pytest.raises(watchlearn.InvalidStep, match="45"):
            control.step([1], 1, action=[45])
        control.step([2], 1)
        control.step([3], 1, action=[0.9])
    replay = load_replay(service, name)
    assert (replay.get_size(), replay.observations[0, 0], replay.actions[0, 0]) == (1, 2, 2)


@pytest.mark.parametrize("bins", [3, None])
def test_a_demonstrated_action_outside_the_bounds_is_refused(client, name, bins):
    with client.datasets.demonstrate(name, 1, TORQUE_SPACE, bins=bins) as demo:
        with pytest.raises(watchlearn.InvalidStep, match="45"):
            demo.show([0], [45])
        demo.show([7], [1])
    assert client.datasets.download(name, "a.csv").read_text().split()[1:] == ["0,7,1"]


def test_a_raw_clients_continuous_action_outside_the_bounds_is_refused(client, call, name):
    role = wire.Demonstrate(dataset=name, spaces=as_spaces(1, TORQUE_SPACE).model_dump_json())
    send = open_raw_stream(call, name, demonstrate=role)
    replies = [
        send(show=wire.Show(observations=bytes(4), continuous_actions=[value]))
        for value in (45, np.nan, 1)
    ]
    assert [reply.error.code for reply in replies] == ["invalid_step", "invalid_step", ""]
    assert client.datasets.get(name).steps == 1


def test_exist_ok_refuses_narrowed_action_bounds(client, name):
    def create_agent(bound):
        space = spaces.Box(-bound, bound, (1,))
        return client.agents.create(name, 1, space, bins=3, algorithm="dqn", exist_ok=True)

    assert create_agent(2).info.created == create_agent(2).info.created
    with pytest.raises(watchlearn.InvalidInput, match=r"(?s)(?=.*-2).*0\.5"):
        create_agent(0.5)


def test_a_small_difference_between_large_float64_observations_is_learned(client, name):
    agent = client.agents.create(name, FLOAT64_SPACE, 2, algorithm="dqn", epsilon_decay=500)
    with agent.connect() as control:
        for cue in np.random.default_rng(0).integers(2, size=1000):
            observation = [UTM_NORTHING + 0.1 * cue]
            control.step(observation, float(control.reset(observation) == cue), terminated=True)
    with agent.connect(learn=False) as control:
        assert [control.reset([UTM_NORTHING + 0.1 * cue]) for cue in (0, 1) * 5] == [0, 1] * 5


def test_a_raw_client_may_send_float32_or_float64_for_a_float64_space(client, service, call, name):
    client.agents.create(name, FLOAT64_SPACE, 2, algorithm="dqn", **ONE_STEP)
    send = open_raw_stream(call, name, drive=wire.Drive(agent=name))
    for status, value in [
        (wire.STATUS_START, np.float32(1.5)),
        (wire.STATUS_RUNNING, np.float64(UTM_NORTHING + 0.1)),
    ]:
        step = wire.Step(statuses=[status], observations=value.tobytes(), rewards=[0])
        assert not send(step=step).error.code
    send(close=wire.Close())
    replay = load_replay(service, name)
    assert (replay.observations[0, 0], replay.next_observations[0, 0]) == (1.5, UTM_NORTHING + 0.1)


@pytest.mark.parametrize("role", ["drive", "demonstrate"])
@pytest.mark.parametrize("space", PIXEL_SPACES.values(), ids=PIXEL_SPACES)
def test_a_raw_clients_value_that_is_not_a_uint8_is_refused(client, call, name, space, role):
    if role == "drive":
        client.agents.create(name, space, 2, algorithm="dqn", conv=[], replay_size=100)
        options = wire.Drive(agent=name)
    else:
        options = wire.Demonstrate(dataset=name, spaces=as_spaces(space, 2).model_dump_json())
    send = open_raw_stream(call, name, **{role: options})
    for value, is_valid in (0.99, False), (256, False), (-1, False), (255, True):
        observations = np.float32([value, *[0] * 255]).tobytes()
        if role == "drive":
            reply = send(step=wire.Step(statuses=[wire.STATUS_START], observations=observations))
        else:
            reply = send(show=wire.Show(observations=observations, actions=[0]))
        assert reply.error.code == ("" if is_valid else "invalid_step")
        assert is_valid or "from 0 to 255" in reply.error.message
    send(close=wire.Close())


def create_dict_space(*keys):
    return spaces.Dict([(key, spaces.Box(0, 1, (1,))) for key in keys])


@pytest.mark.parametrize("teacher_kind", ["dataset", "agent"])
def test_a_watcher_matches_dict_keys_by_name(client, name, teacher_kind):
    """The action is `cue`. A watcher that matched inputs by position would copy `inverse`."""
    space, source = create_dict_space("inverse", "cue"), f"{name}-source"
    observations = [{"cue": [cue], "inverse": [1 - cue]} for cue in (0, 1)]
    if teacher_kind == "dataset":
        teacher = client.datasets.demonstrate(source, space, 2)
    else:
        teacher = client.agents.create(source, space, 2, algorithm="dqn").connect()
    teachers = [{"kind": "live", teacher_kind: source}]
    watcher = client.agents.create(
        name, create_dict_space("cue", "inverse"), 2, algorithm="bc", teachers=teachers
    )
    with teacher, watcher.connect() as control:
        for cue in (0, 1) * 10:
            if teacher_kind == "dataset":
                teacher.show(observations[cue], cue)
            else:
                teacher.reset(observations[cue])
                teacher.step(observations[cue], 0, terminated=True, action=cue)
        for _ in range(30):
            control.reset(observations[0])
    with watcher.connect(learn=False) as control:
        assert [control.reset(observation) for observation in observations] == [0, 1]
