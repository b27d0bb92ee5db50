# Atari in under an hour without a GPU. docs/results/atari.md has the scores.
# python -m rl_zoo3.train --algo dqvmax --env PongNoFrameskip-v4 -conf sb3_dqv.presets.cpu.dqvmax --eval-freq -1
atari:
  env_wrapper:
    - sb3_dqv.AtariWrapper:
        screen_size: 42
  policy: CnnPolicy
  policy_kwargs: "dict(architecture='pooled', he_init=True, center_images=True, optimizer_kwargs=dict(eps=1e-5))"
  n_timesteps: 1500000
  n_envs: 16
  train_freq: 1  # an update per 16 steps
  batch_size: 32
  learning_rate: 5.0e-4
  lr_final_fraction: 0.05
  loss: huber
  gamma: 0.95  # a short run learns a short horizon sooner
  n_steps: 3
  prioritized_replay: true
  buffer_size: 1000000
  learning_starts: 10000
  target_update_interval: 1000
  exploration_steps: 50000
  exploration_final_eps: 0.05  # that of the no-op regime, so that the agent learns to recover from random actions
