# The experiment of the poster "Environment-related differences of Deep Q-learning and Double Deep Q-learning",
# with the settings that its grid search chose, and with the DQV family added.
# Cost: 240 runs, about 4 core-hours.
title: DQN, Double DQN and the DQV family on the poster's four tasks
algos: [deepq, ddqn, dqv, dqvmax]
seeds: 15
n_timesteps: 50000
preset: none

envs:
  CartPole-v1:
    gamma: 0.8
    policy_kwargs: {net_arch: [256]}
    target_score: 195
  Acrobot-v1:
    target_score: -150
  MountainCar-v0:
    target_score: -500
  Pendulum-v1:  # 16 torques, as in every study
    gamma: 0.9
    target_score: -1500

hyperparams:
  env_kwargs: {max_episode_steps: 1000}
  policy_kwargs: {net_arch: [128]}
  gamma: 0.99
  learning_rate: 1e-3
  loss: huber
  batch_size: 128
  buffer_size: 10000
  learning_starts: 128
  train_freq: 1
  gradient_steps: 1
  target_update_interval: 10
  exploration_initial_eps: 1.0
  exploration_final_eps: 0.05
  exploration_steps: 1000

evaluation:
  every: 5000
  episodes: 1
  final_episodes: 10
