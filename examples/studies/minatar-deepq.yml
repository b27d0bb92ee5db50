# DeepQ's own tuning, from DQV-Max's minatar entry and with about as many steps as that was tuned with.
# docs/results/minatar.md has the result. Cost: 33 runs, about 1.5 core-hours.
title: Tuning DeepQ on MinAtar
algos: [deepq]
settings: dqvmax
envs: [MinAtar/Breakout-v1, MinAtar/Seaquest-v1, MinAtar/SpaceInvaders-v1]
n_timesteps: 450000
variants:
  same: {}
  rate-1e-3: {learning_rate: 1e-3}
  rate-4e-3: {learning_rate: 4e-3}
  advantage-0.7: {advantage_learning: 0.7}
  target-250: {target_update_interval: 250}
  target-4000: {target_update_interval: 4000}
  gamma-0.97: {gamma: 0.97}
  priorities: {prioritized_replay: true}
  3-step: {n_steps: 3}
  # At full length: the best two of those together, and then also with a lower discount and a higher rate.
  best-two: {n_timesteps: 1e6, prioritized_replay: true, target_update_interval: 4000}
  best-four: {n_timesteps: 1e6, prioritized_replay: true, target_update_interval: 4000, gamma: 0.97, learning_rate: 3e-3}
evaluation: {every: 1e7, final_episodes: 1, value_bias: false}
