# The minatar entry of DQV-Max on seeds that tuning never saw, DQV with the same, and DeepQ with the best of minatar-deepq.yml.
# docs/results/minatar.md has the result. Cost: 75 runs, about 8 core-hours.
title: The minatar entry
algos:
  dqvmax:
  deepq: {prioritized_replay: true, target_update_interval: 4000}
  dqv:
envs: [MinAtar/Asterix-v1, MinAtar/Breakout-v1, MinAtar/Freeway-v1, MinAtar/Seaquest-v1, MinAtar/SpaceInvaders-v1]
seeds: [101, 102, 103, 104, 105]
evaluation: {every: 1e7, final_episodes: 30, value_bias: false}  # training scores count, as in the published runs
