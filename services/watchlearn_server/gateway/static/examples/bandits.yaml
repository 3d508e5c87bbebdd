# Social bandit models in a design of your own.
kind: bandit
name: Four arms
design:
  arms: 4
  pulls: 20
  blocks: [play-play, watch-play]
estimators: [no-watching, naive]
runs: 2000
