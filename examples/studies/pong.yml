# The paper's Figs. 1 and 2 in small: four algorithms on Pong, equal in all but their targets.
# docs/results/atari.md has the result.
# Cost: 8 runs, each an estimated 15 to 20 minutes on one CPU core.
title: DQN, DDQN, DQV and DQV-Max on Pong
algos: [dqn, ddqn, dqv, dqvmax]
envs:
  Pong: {target_score: 0}
seeds: [11, 12]
n_timesteps: 6e5
preset: none
hyperparams:
  env_wrapper:
    - sb3_dqv.AtariWrapper: {screen_size: 42}
  policy_kwargs: {architecture: micro, he_init: true, center_images: true, optimizer_kwargs: {eps: 1.0e-5}}
  n_envs: 16
  train_freq: 1  # an update per 16 steps
  batch_size: 32
  learning_rate: lin_8e-4
  loss: huber
  gamma: 0.97
  n_steps: 3
  buffer_size: 1e5
  learning_starts: 1e4
  target_update_interval: 1000
  exploration_initial_eps: 0.5
  exploration_final_eps: 0.05
  exploration_steps: 5e4
evaluation: {every: 5e4}
