# Figs. 1 and 2 of the DQV paper, on MinAtar: the bare equations with the settings of the DQN in
# github.com/brett-daley/reg-duel-q. All arms have one ε schedule, so they differ in their targets alone.
# Cost: 100 runs, about 22 core-hours.
title: "Figs. 1 and 2 on MinAtar: learning speed and value bias"
algos: [deepq, ddqn, dqv, dqvmax]
envs: [MinAtar/Asterix-v1, MinAtar/Breakout-v1, MinAtar/Freeway-v1, MinAtar/Seaquest-v1, MinAtar/SpaceInvaders-v1]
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
