# Does bfloat16 inside large layers cost any score? Each network is wide enough to have such layers.
# docs/results/precision.md has the result. Cost: 40 runs, under a core-hour on a CPU with bfloat16 instructions.
title: bfloat16 against float32
algos: [dqv]
envs:
  Acrobot-v1: &wide {policy_kwargs: {net_arch: [256, 256]}}
  CartPole-v1: *wide
seeds: 10
variants:
  float32: {precision: float32}
  bfloat16: {precision: bfloat16}
