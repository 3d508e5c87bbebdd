# Any Gymnasium id will do. A sweep makes one agent for each value.
name: Acrobot
env: Acrobot-v1
steps: 40000
seeds: 6
target: -100
eval: {episodes: 5}
agents:
  dqn: {sweep: {n_step: [1, 5]}}
