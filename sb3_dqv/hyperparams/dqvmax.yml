# DQV-Max. docs/results/small-tasks.md says how the classic-control entries were found, and what they score.
# They were tuned in their tasks' own units of reward, so they do not scale them.

# What the classic-control entries of DQV and DQV-Max share, and the rounded median of each searched value.
default: &shared
  policy: MlpPolicy
  n_timesteps: 1000000
  policy_kwargs: "dict(net_arch=[128, 128])"
  lr_final_fraction: 0.05
  batch_size: 128
  learning_starts: 1000
  learning_rate: 2.0e-3
  buffer_size: 17000
  n_steps: 4
  target_update_interval: 70
  exploration_fraction: 0.15
  exploration_final_eps: 0.025
  gamma: 0.99

atari:
  env_wrapper:
    - sb3_dqv.AtariWrapper
  policy: CnnPolicy
  policy_kwargs: "dict(he_init=True, center_images=True)"
  n_timesteps: 10000000
  n_steps: 3
  learning_rate: 1.0e-4
  target_update_interval: 1000
  buffer_size: 1000000
  learning_starts: 20000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01

# docs/results/minatar.md has the scores.
minatar:
  policy: CnnPolicy
  policy_kwargs: "dict(architecture='pooled-board', layer_norm=True, he_init=True)"
  n_timesteps: 1000000
  advantage_learning: 0.9
  n_envs: 16
  train_freq: 1
  batch_size: 64
  learning_rate: 2.0e-3
  lr_final_fraction: 0.05
  buffer_size: 100000
  learning_starts: 2000
  target_update_interval: 1000
  exploration_initial_eps: 1.0
  exploration_fraction: 0.1
  exploration_final_eps: 0.01

CartPole-v1:  # trial 0
  <<: *shared
  n_timesteps: 50000
  learning_rate: 2.00e-3
  v_learning_rate: 2.00e-3
  buffer_size: 10000
  n_steps: 4
  target_update_interval: 100
  exploration_fraction: 0.2
  exploration_final_eps: 0.01
  gamma: 0.99
  scale_rewards: false

Acrobot-v1:  # by hand
  <<: *shared
  n_timesteps: 100000
  n_envs: 4
  train_freq: 1
  gradient_steps: 3
  learning_rate: 1.5e-3
  lr_final_fraction: 0.01
  buffer_size: 20000
  n_steps: 3
  target_update_interval: 32
  exploration_fraction: 0.1
  exploration_final_eps: 0.1
  gamma: 0.99
  scale_rewards: false

MountainCar-v0:  # trial 12
  <<: *shared
  n_timesteps: 120000
  policy_kwargs: "dict(net_arch=[128, 128], rescale_inputs=True)"
  train_freq: 16
  gradient_steps: 4
  exploration_initial_eps: 1.0
  learning_rate: 3.41e-3
  v_learning_rate: 2.73e-3
  buffer_size: 45200
  n_steps: 5
  target_update_interval: 320
  exploration_fraction: 0.118
  exploration_final_eps: 0.0409
  gamma: 0.995
  scale_rewards: false

Pendulum-v1:  # trial 12
  <<: *shared
  n_timesteps: 50000
  env_wrapper:
    - sb3_dqv.DiscretizeBox: {bins: 16}
  learning_rate: 1.15e-3
  v_learning_rate: 2.33e-4
  buffer_size: 13700
  n_steps: 3
  target_update_interval: 25
  exploration_fraction: 0.18
  exploration_final_eps: 0.0176
  gamma: 0.98
  scale_rewards: false
