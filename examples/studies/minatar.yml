# The minatar entry of DQV-Max on seeds that tuning never saw, and DQV and DeepQ with the same settings.
# docs/results/minatar.md has the result. Cost: 75 runs, about 11 core-hours.
title: The minatar entry
algos: [dqvmax, deepq, dqv]
envs: [MinAtar/Asterix-v1, MinAtar/Breakout-v1, MinAtar/Freeway-v1, MinAtar/Seaquest-v1, MinAtar/SpaceInvaders-v1]
seeds: [101, 102, 103, 104, 105]
evaluation: {every: 1e7, final_episodes: 30, value_bias: false}  # training scores count, as in the published runs
