# A search like the poster's: one grid for all algorithms jointly, on other seeds than poster.yml reports.
# Cost: 1,280 runs, about 5 hours on two cores.
title: A joint grid search on the poster's tasks
algos: [dqn, ddqn, dqv, dqvmax]
envs: [CartPole-v1, Acrobot-v1, MountainCar-v0, Pendulum-v1]
seeds: [100, 101, 102, 103, 104, 105, 106, 107, 108, 109]
n_timesteps: 16000
preset: none

hyperparams:
  env_kwargs: {max_episode_steps: 1000}
  policy_kwargs: {net_arch: [128]}
  learning_rate: 1e-3
  loss: huber
  batch_size: 128
  buffer_size: 10000
  learning_starts: 128
  train_freq: 1
  exploration_initial_eps: 1.0
  exploration_final_eps: 0.05
  exploration_steps: 1000

grid:
  gamma: [0.8, 0.9, 0.95, 0.99]
  target_update_interval: [10, 100]

evaluation: {every: 16000, episodes: 1, final_episodes: 10}
