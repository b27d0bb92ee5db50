# What n-step returns and priorities each add to DQV-Max. All else is trial 0 of its search on Acrobot, in a fifth of the steps.
# Cost: 20 runs, about 4 minutes on two cores.
title: N-step returns and priorities in DQV-Max
algos: [dqvmax]
envs:
  Acrobot-v1: {target_score: -150}
seeds: [101, 102, 103, 104, 105]
n_timesteps: 20000
hyperparams:
  n_envs: 1
  train_freq: 4
  gradient_steps: 1
  learning_rate: 2e-3
  lr_final_fraction: 0.05
  buffer_size: 10000
  target_update_interval: 100
  exploration_fraction: 0.2
  exploration_final_eps: 0.01
variants:
  neither: {n_steps: 1}
  4 steps: {n_steps: 4}
  priorities: {n_steps: 1, prioritized_replay: true}
  both: {n_steps: 4, prioritized_replay: true}
evaluation: {every: 1e6, value_bias: false}
