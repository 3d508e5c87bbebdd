# Four agents that watch each other, against four that do not.
name: A population
env: cartpole
steps: 15000
seeds: 10
eval: {every: 500, episodes: 5}
agents:
  apart: {algorithm: dqn, population: 4}
  together: {algorithm: trust, population: 4}
