# DQV. The classic-control entries were set by hand, not searched; docs/tuning.md has their scores.

# What the classic-control entries share. V averages over the actions in the buffer, so it gains from a short buffer,
# a low final ε and n-step returns.
default: &shared
  policy: MlpPolicy
  n_timesteps: 1000000
  policy_kwargs: "dict(net_arch=[128, 128])"
  learning_rate: 2.0e-3
  lr_final_fraction: 0.05
  batch_size: 128
  buffer_size: 10000
  learning_starts: 1000
  n_steps: 4
  target_update_interval: 100
  exploration_fraction: 0.2
  exploration_final_eps: 0.01

atari:
  env_wrapper:
    - sb3_dqv.AtariWrapper
  policy: CnnPolicy
  n_timesteps: 10000000
  learning_rate: 1.0e-4
  target_update_interval: 1000
  buffer_size: 1000000
  learning_starts: 20000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01

CartPole-v1:
  <<: *shared
  n_timesteps: 50000

Acrobot-v1:
  <<: *shared
  n_timesteps: 100000

Pendulum-v1:
  <<: *shared
  n_timesteps: 50000
  env_wrapper:
    - sb3_dqv.DiscretizeBox: {bins: 16}

# Close to the zoo's DQN. With the shared settings the car seldom or never reaches the flag.
MountainCar-v0:
  <<: *shared
  n_timesteps: 120000
  learning_rate: 4.0e-3
  gamma: 0.98
  train_freq: 16
  gradient_steps: 4
  target_update_interval: 600
  exploration_initial_eps: 1.0
  exploration_final_eps: 0.03
  n_steps: 2
  policy_kwargs: "dict(net_arch=[128, 128], rescale_inputs=True)"
