import pytest

from watchlearn import InvalidInput
from watchlearn.spec_files import add_lines, decode_spec


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("env: cartpole\nsteps 100\nseeds: 2\n", 2, "needs a colon"),
        ("env cartpole\n\n# A comment.\nsteps: 100\n", 1, "needs a colon"),
        ("env cartpole\nsteps: 100\n", 1, "needs a colon"),
        ("agents:\n  dqn:\n    gamma 0.9\n    n_step: 2\n", 3, "needs a colon"),
        ("env: cartpole\nagents: [dqn, bc\nsteps: 100\n", 2, "[ is not closed"),
        ("env: cartpole\neval: {every: 5\nsteps: 100\n", 2, "{ is not closed"),
        ("env: cartpole\nagents: [dqn,\n\n", 2, "not closed"),
        ('{\n"env": "cartpole"\n"steps": 100\n}', 2, "comma"),
        ('env: cartpole\nname: "Mine\nsteps: 100\n', 2, "quotation mark is not closed"),
        ("env: cartpole\nname: Run: two\n", 2, "needs quotation marks"),
        ("env: cartpole\n  steps: 100\n", 2, "indentation"),
        ("agents:\n    dqn: {}\n  bc: {}\n", 3, "indentation"),
        ("agents:\n\tdqn: {}\n", 2, "tab"),
        ("steps: 1\nenv: cartpole\nsteps: 2\n", 3, 'duplicate key "steps"; remove'),
        ("agents:\n  dqn: {gamma: 1, gamma: 0}\n", 2, 'duplicate key "gamma"'),
    ],
)
def test_a_syntax_error_names_its_line_and_cause(text, line, cause):
    with pytest.raises(InvalidInput, match=f"line {line}: ") as raised:
        decode_spec(text.encode(), is_json=False)
    add_lines(raised.value, text.encode())
    (problem,) = raised.value.problems
    assert problem["line"] == str(line)
    assert cause in problem["message"]
