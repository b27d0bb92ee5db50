# Double DQN. The classic-control entries have the values of the zoo's DQN, so that only the target differs.
default:
  policy: MlpPolicy
  n_timesteps: 1000000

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
  loss: huber

# The settings of the DQN in github.com/brett-daley/reg-duel-q. They have not been tuned here.
# Its eps of 3.125e-4 goes with half the squared error, and Adam takes the same steps on ours with twice that.
minatar:
  policy: CnnPolicy
  policy_kwargs: "dict(he_init=False, layer_norm=False, optimizer_kwargs=dict(eps=6.25e-4))"
  n_timesteps: 1000000
  learning_rate: 2.5e-4
  batch_size: 32
  buffer_size: 100000
  learning_starts: 1000
  target_update_interval: 1000
  exploration_initial_eps: 1.0
  exploration_steps: 250000
  exploration_final_eps: 0.01
  max_grad_norm: .inf
  scale_rewards: false

CartPole-v1:
  n_timesteps: 50000
  policy: MlpPolicy
  learning_rate: 0.0023
  batch_size: 64
  buffer_size: 100000
  learning_starts: 1000
  gamma: 0.99
  target_update_interval: 10
  train_freq: 256
  gradient_steps: 128
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
  policy_kwargs: dict(net_arch=[256, 256])
  loss: huber
  scale_rewards: false

Acrobot-v1:
  n_timesteps: 100000
  policy: MlpPolicy
  learning_rate: 0.00063
  batch_size: 128
  buffer_size: 50000
  learning_starts: 0
  gamma: 0.99
  target_update_interval: 250
  train_freq: 4
  gradient_steps: -1
  exploration_fraction: 0.12
  exploration_final_eps: 0.1
  policy_kwargs: dict(net_arch=[256, 256])
  loss: huber
  scale_rewards: false

MountainCar-v0:
  n_timesteps: 120000
  policy: MlpPolicy
  learning_rate: 0.004
  batch_size: 128
  buffer_size: 10000
  learning_starts: 1000
  gamma: 0.98
  target_update_interval: 600
  train_freq: 16
  gradient_steps: 8
  exploration_fraction: 0.2
  exploration_final_eps: 0.07
  policy_kwargs: dict(net_arch=[256, 256])
  loss: huber
  scale_rewards: false

# The zoo's DQN has no entry for Pendulum. These are its values for Acrobot.
Pendulum-v1:
  env_wrapper:
  - sb3_dqv.DiscretizeBox:
      bins: 16
  n_timesteps: 50000
  policy: MlpPolicy
  learning_rate: 0.00063
  batch_size: 128
  buffer_size: 50000
  learning_starts: 0
  gamma: 0.99
  target_update_interval: 250
  train_freq: 4
  gradient_steps: -1
  exploration_fraction: 0.12
  exploration_final_eps: 0.1
  policy_kwargs: dict(net_arch=[256, 256])
  loss: huber
  scale_rewards: false
