"""Two robots at once. One has learned its job; the newcomer watches it, and copies it."""

from collections import Counter

import gymnasium

import watchlearn

client = watchlearn.Client()
envs = [gymnasium.make("CartPole-v1") for _ in range(2)]
spaces = envs[0].observation_space, envs[0].action_space

# The veteran is trained in simulation, by a job.
spec = {"env": "cartpole", "steps": 50_000, "target": 500, "stop_at_target": True}
trained = client.submit(spec).wait().saved("trust", 0)
veteran = client.agents.create("veteran", start_from=trained, exist_ok=True)
teachers = [{"kind": "live", "agent": "veteran"}]
newcomer = client.agents.create(
    "newcomer", *spaces, algorithm="bc", teachers=teachers, exist_ok=True
)

# Only the veteran's states and actions reach the newcomer: no rewards, and no weights.
with veteran.connect(learn=False) as first, newcomer.connect() as second:
    controls, reasons = [first, second], Counter()
    actions = [controls[i].reset(envs[i].reset(seed=i)[0]) for i in range(2)]
    for _ in range(3000):
        reasons[second.decision.reason] += 1
        for i, (env, control) in enumerate(zip(envs, controls, strict=True)):
            actions[i] = control.step(*env.step(actions[i])[:4])
            if actions[i] is None:
                actions[i] = control.reset(env.reset()[0])
print("The newcomer's actions:", dict(reasons))

score = client.submit({"kind": "evaluate", "agent": "newcomer", "env": "cartpole"}).wait().score
print(f"After 3,000 steps the newcomer scores {score.value}")
