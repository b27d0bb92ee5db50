# DQV-Max's minatar entry, with one ingredient at a time put back to the published DQN's. The whole entry is in minatar.yml.
# docs/results/minatar.md has the result. Cost: 60 runs, about 7 core-hours.
title: What each ingredient of the minatar entry is worth
algos: [dqvmax]
envs: [MinAtar/Asterix-v1, MinAtar/Breakout-v1, MinAtar/Freeway-v1, MinAtar/Seaquest-v1, MinAtar/SpaceInvaders-v1]
seeds: [101, 102, 103]
variants:
  no-advantage-learning: {advantage_learning: 0}
  one-convolution: {policy_kwargs: {architecture: separate}}
  no-layer-norm: {policy_kwargs: {layer_norm: false, he_init: false}}
  constant-low-rate: {learning_rate: 2.5e-4, lr_final_fraction: 1}
evaluation: {every: 1e7, final_episodes: 30, value_bias: false}
