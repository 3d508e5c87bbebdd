# Four agents on the SLDRL paper's map, with an expert to watch.
name: Foraging with an expert
env: foraging
steps: 4000
seeds: 30
target: optimal
teachers: [expert]
agents: [dqn, bc, sldrl, trust]
