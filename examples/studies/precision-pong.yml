# As precision.yml, on Pong with Nature's networks, of which all but the output layers are large.
# Cost: 8 runs, about 3 core-hours on a CPU with bfloat16 instructions.
title: bfloat16 against float32 on Pong
algos: [dqv]
envs: [Pong]
seeds: 4
n_timesteps: 3e5
preset: cpu
hyperparams:
  env_wrapper: [sb3_dqv.AtariWrapper]
  policy_kwargs: {architecture: separate}
  learning_rate: 3.0e-4
variants:
  float32: {precision: float32}
  bfloat16: {precision: bfloat16}
evaluation: {every: 1e7, final_episodes: 10, value_bias: false}
