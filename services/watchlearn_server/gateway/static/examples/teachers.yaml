# Which of three teachers is worth following? The trust agent finds out.
name: Good and bad teachers
env: cartpole
steps: 15000
seeds: 30
target: 475
eval: {every: 250, episodes: 5}
teachers:
  - {kind: random}
  - {kind: expert, noise: 0.3}
  - {kind: experienced, trained_steps: 500}
agents: [dqn, trust]
