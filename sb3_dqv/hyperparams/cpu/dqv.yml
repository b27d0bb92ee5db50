# Atari in half an hour without a GPU. docs/results/atari.md has the scores.
# python -m rl_zoo3.train --algo dqv --env PongNoFrameskip-v4 -conf sb3_dqv.presets.cpu.dqv --eval-freq -1
atari:
  env_wrapper:
    - sb3_dqv.AtariWrapper:
        screen_size: 42
  policy: CnnPolicy
  policy_kwargs: "dict(architecture='micro', he_init=True, center_images=True, optimizer_kwargs=dict(eps=1e-5))"
  n_timesteps: 600000
  n_envs: 8
  train_freq: 1  # an update per 8 steps
  batch_size: 32
  learning_rate: 5.0e-4
  lr_final_fraction: 0.05
  loss: huber
  gamma: 0.97  # a short run learns a short horizon sooner
  n_steps: 5
  prioritized_replay: true
  buffer_size: 100000
  learning_starts: 10000
  target_update_interval: 1000
  exploration_steps: 50000
  exploration_final_eps: 0.05  # that of the no-op regime, so that the agent learns to recover from random actions
