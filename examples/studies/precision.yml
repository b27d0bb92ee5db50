# Does bfloat16 cost any score where values near 100 differ little between actions? The network is wide enough to use it.
# docs/results/precision.md has the result. Cost: 20 runs, about 10 core-minutes on a CPU with bfloat16 instructions.
title: bfloat16 against float32 on CartPole
algos: [dqv]
envs: [CartPole-v1]
seeds: 10
hyperparams:
  policy_kwargs: {net_arch: [256, 256]}
variants:
  float32: {precision: float32}
  bfloat16: {precision: bfloat16}
