import collections
import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import watchlearn
from helpers import ROOT
from watchlearn.models.agents import SldrlSettings
from watchlearn.models.specs import TrainSpec
from watchlearn.spec_files import decode_spec
from watchlearn_server import jobs
from watchlearn_server.jobs.local import FileResourceLoader

BASE = {"env": "foraging", "steps": 100}


def resolve(**changes):
    return jobs.resolve(watchlearn.load_spec(BASE | changes), FileResourceLoader())[0]


def create_map_spec(*rows):
    return {"env": {"id": "foraging", "options": {"map": list(rows)}}}


@pytest.mark.parametrize(
    ("changes", "field", "advice"),
    [
        ({"agents": ["sldrl"]}, "agents.sldrl.teachers", "teachers: [{kind: expert}]"),
        ({"agents": {"dqn": {"teachers": ["expert"]}}}, "agents.dqn.teachers", "use trust"),
        ({"agents": {"a": {"algorithm": "lab/x"}}}, "agents.a.algorithm", "--env-module"),
        ({"teachers": ["lab/x"]}, "teachers.0.kind", "--env-module"),
        ({"agents": {"a": {"algorithm": "a2c"}}}, "agents.a", "one of dqn, sac, ppo, bc"),
        ({"agents": {"dqn": {"learnig_rate": 1}}}, "agents.dqn.learnig_rate", "learning_rate?"),
        ({"agents": {"dqn": {"hidden": [0]}}}, "agents.dqn.hidden.0", "equal to 1"),
        ({"agents": {"dqn": {"hidden": [16000] * 9}}}, "agents.dqn", "lower replay_size, hidden"),
        ({"agents": {"dqn": {"start_from": "no/such/0"}}}, "agents.dqn.start_from", "no agent"),
        ({"agents": {"bc": {"demos_from": "x"}}}, "agents.bc.demos_from", "add one"),
        ({"agents": {"../x": {}}}, "agents.../x.[key]", "no slash"),
        ({"step": 5}, "step", "did you mean steps?"),
        ({"steps": True}, "steps", "not true or false"),
        ({"episodes": 5}, "spec", "either steps or episodes"),
        ({"seeds": [1, 2, 1]}, "seeds", "seed 1 is listed twice"),
        ({"env": "Cartpole-v1"}, "env", "CartPole-v1"),
        ({"env": "os:Anything-v0"}, "env", "unknown environment"),
        ({"env": "CartPole-v1", "target": "optimal"}, "target", "give a score"),
        ({"env": "Match-v0", "teachers": ["expert"], "agents": ["bc"]}, "teachers.0", "use kind"),
        ({"stop_at_target": True}, "stop_at_target", "give one"),
        ({"steps": 10**9, "eval": {"every": 1}}, "eval.every", "less often"),
        ({"sweep": {"gama": [1]}}, "sweep.gama", "gamma?"),
        ({"sweep": {"gamma": [2]}}, "agents.trust.gamma", "less than or equal to 1"),
        ({"compare": [["trust", "x"]]}, "compare", "no agent is named 'x'"),
        (create_map_spec("S.", "1"), "env.options.map", "row 2 has 1 cells"),
        (create_map_spec("S#1"), "env.options.map", "cut target 1 off"),
        (create_map_spec("..1"), "env.options.map", "one start"),
    ],
)
def test_a_bad_spec_names_the_field_and_the_fix(changes, field, advice):
    with pytest.raises(watchlearn.InvalidInput) as raised:
        resolve(**changes)
    (problem,) = raised.value.problems
    assert problem["field"] == field
    assert advice in problem["message"]


def test_the_preset_fills_in_only_what_was_not_given():
    agents = {"sldrl": {"preset": "paper", "gamma": 0.5}, "bc": {"preset": "paper"}}
    resolved = resolve(agents=agents, teachers=["expert"]).agents
    sldrl = resolved["sldrl"]
    assert (sldrl.gamma, sldrl.epsilon_end, sldrl.hidden, sldrl.matching) == (
        0.5,
        0.3,
        [24, 24],
        "neighbours",
    )
    assert resolved["bc"].demos_from == "sldrl"


def test_a_sweep_makes_an_agent_for_each_combination():
    agents = {"dqn": {}, "sldrl": {"sweep": {"memory_size": [5, 20]}}}
    resolved = resolve(agents=agents, teachers=["expert"], sweep={"hidden": [[8, 4]]})
    assert [(n, a.hidden, getattr(a, "memory_size", None)) for n, a in resolved.agents.items()] == [
        ("dqn,hidden=8x4", [8, 4], None),
        ("sldrl,hidden=8x4,memory_size=5", [8, 4], 5),
        ("sldrl,hidden=8x4,memory_size=20", [8, 4], 20),
    ]


@pytest.mark.parametrize(
    "example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda p: p.name
)
def test_resolving_twice_changes_nothing(example):
    once = resolve(**{"steps": None} | watchlearn.load_spec(example).to_wire())
    assert resolve(**once.to_wire()).model_dump() == once.model_dump()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_and_json_as_people_save_them(encoding):
    text = "env: cartpole\r\nsteps: 1e4\r\nagents:\r\n  dqn:\r\n  no: {learning_rate: 3e-4}\r\n"
    spec = decode_spec(text.encode(encoding), is_json=False)
    assert (spec.steps, spec.agents["no"].learning_rate) == (10_000, 0.0003)
    assert decode_spec(json.dumps(spec.to_wire(), indent="\t").encode(encoding), True) == spec


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 20}]\n" for i in range(10)
)


@pytest.mark.parametrize(
    ("text", "is_json", "message"),
    [
        ("steps: 1\nsteps: 2", False, "duplicate key"),
        ('{"steps": 1, "steps": 2}', True, "given twice"),
        ("env: !!python/object/apply:os.getcwd []", False, "not valid YAML"),
        (ALIAS_BOMB, False, "values at most"),
        ("a: &a [*a]", False, "nested"),
        ("[" * 100_000, True, "nested"),
        ("[" * 1000, False, "depth"),
        (" " * 2**21, False, "bytes at most"),
        ("", False, "set of fields"),
    ],
    ids=range(9),
)
def test_an_unusable_file_is_refused(text, is_json, message):
    with pytest.raises(watchlearn.Error, match=message):
        decode_spec(text.encode(), is_json)


WORDS = st.sampled_from(
    [
        *TrainSpec.model_fields,
        "id",
        "options",
        "map",
        "every",
        "expert",
        "peer",
        "sldrl",
        "paper",
        "cartpole",
        "count",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 5) | st.floats() | st.text(max_size=3) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=5,
)


def single_fields(model):
    """Small integers are valid for many fields, so they are drawn as often as other values."""
    values = st.booleans().flatmap(lambda is_small: st.integers(1, 5) if is_small else VALUES)
    return st.dictionaries(
        st.sampled_from(list(model.model_fields)), values, min_size=1, max_size=1
    )


def test_any_spec_is_refused_or_runs():
    outcomes = collections.Counter()

    @given(
        st.tuples(single_fields(TrainSpec), st.just({}))
        | st.tuples(st.just({}), single_fields(SldrlSettings))
    )
    def check_spec(overrides):
        changes, settings = overrides
        spec = BASE | {"teachers": ["expert"], "agents": {"sldrl": settings}} | changes
        try:
            result = watchlearn.run(spec, workers=1)
        except watchlearn.InvalidInput as error:
            problems = error.problems
        else:
            assert "NaN" not in result.model_dump_json()
            assert all(run.scores for agent in result.agents.values() for run in agent.runs)
            outcomes["accepted"] += 1
            return
        assert problems
        outcomes["refused"] += 1

    check_spec()
    assert min(outcomes["accepted"], outcomes["refused"]) >= 5, outcomes


@given(st.text("envstp: -[]{}&*!|>'\"#%@`1.e\n\t,?", max_size=30), st.booleans())
def test_any_text_is_refused_or_read(text, is_json):
    with contextlib.suppress(watchlearn.InvalidInput):
        assert decode_spec(text.encode(), is_json).kind == "train"
