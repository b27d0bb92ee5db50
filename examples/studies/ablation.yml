# What n-step returns and priorities each add to DQV-Max. All else is its Acrobot entry, in a fifth of the steps.
# Cost: 20 runs, about 4 minutes on two cores.
title: N-step returns and priorities in DQV-Max
algos: [dqvmax]
envs:
  Acrobot-v1: {target_score: -150}
seeds: [101, 102, 103, 104, 105]
n_timesteps: 20000
variants:
  neither: {n_steps: 1}
  4 steps: {n_steps: 4}
  priorities: {n_steps: 1, prioritized_replay: true}
  both: {n_steps: 4, prioritized_replay: true}
evaluation: {every: 1e6, value_bias: false}
