# DQV-Max's minatar entry, with one ingredient at a time put back to the published DQN's. The whole entry is in minatar.yml.
# docs/results/minatar.md has the result. Cost: 75 runs, about 8 core-hours.
title: What each ingredient of the minatar entry is worth
algos: [dqvmax, deepq]
envs: [MinAtar/Asterix-v1, MinAtar/Breakout-v1, MinAtar/Freeway-v1, MinAtar/Seaquest-v1, MinAtar/SpaceInvaders-v1]
seeds: [101, 102, 103]
variants:
  no-v: {algos: [deepq]}
  no-advantage-learning: {algos: [dqvmax], advantage_learning: 0}
  one-convolution: {algos: [dqvmax], policy_kwargs: {architecture: separate}}
  no-layer-norm: {algos: [dqvmax], policy_kwargs: {layer_norm: false, he_init: false}}
  constant-low-rate: {algos: [dqvmax], learning_rate: 2.5e-4, lr_final_fraction: 1}
evaluation: {every: 1e7, final_episodes: 30, value_bias: false}
