# The paper's Figs. 1 and 2 in small: four algorithms on Pong, equal in all but their targets.
# Cost: 8 runs, each 30 to 60 minutes on one CPU core.
title: DQN, DDQN, DQV and DQV-Max on Pong
algos: [dqn, ddqn, dqv, dqvmax]
envs:
  Pong: {target_score: 0}
seeds: [11, 12]
n_timesteps: 6e5
preset: none
hyperparams:
  policy_kwargs: {architecture: tiny, he_init: true, center_images: true, optimizer_kwargs: {eps: 1.0e-5}}
  n_envs: 8
  train_freq: 1
  batch_size: 32
  learning_rate: 3e-4
  loss: huber
  n_steps: 3
  buffer_size: 1e5
  learning_starts: 1e4
  target_update_interval: 1000
  exploration_initial_eps: 0.5
  exploration_final_eps: 0.02
  exploration_steps: 5e4
evaluation: {every: 1e5}
