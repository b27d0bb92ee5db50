default:
  policy: MlpPolicy
  n_timesteps: 1000000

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
  policy: MlpPolicy
  n_timesteps: 50000

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 100000

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 120000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 50000
  env_wrapper:
    - sb3_dqv.DiscretizeBox: {bins: 16}
