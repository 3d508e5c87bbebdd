# Four agents that watch each other, against four that do not.
env: cartpole
steps: 30000
seeds: 40
target: 475
eval: {every: 1000, episodes: 10}
agents:
  apart: {algorithm: dqn, population: 4}
  together: {algorithm: trust, population: 4}
