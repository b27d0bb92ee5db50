# Fig. 3 of the DQV paper, on MinAtar. The arm with separate networks is DQV of claims-minatar.yml, whose settings these are.
# Cost: 30 runs, about 7 core-hours.
title: "Fig. 3 on MinAtar: what Q and V may share"
algos: [dqv]
envs: [MinAtar/Breakout-v1, MinAtar/Seaquest-v1]
variants:
  hard: {policy_kwargs: {architecture: hard}}
  trunk: {policy_kwargs: {architecture: dueling-1st}}
  tiny: {policy_kwargs: {architecture: tiny}}
seeds: 5
n_timesteps: 1e6
preset: none

hyperparams:
  policy_kwargs: {optimizer_kwargs: {eps: 6.25e-4}}  # the published 3.125e-4 goes with half the squared error
  learning_rate: 2.5e-4
  loss: mse
  max_grad_norm: .inf
  gamma: 0.99
  batch_size: 32
  train_freq: 4
  buffer_size: 100000
  learning_starts: 1000
  target_update_interval: 1000
  exploration_initial_eps: 1.0
  exploration_final_eps: 0.01
  exploration_steps: 250000

evaluation: {every: 100000, episodes: 3, final_episodes: 30}
