# Fig. 1 of the DQV paper: learning curves on three games. The paper's DQN starts from ε 1 and its DQV from 0.5,
# so one more arm gives DQN the same start.
# Cost: 75 runs of 10M steps, each about 30 hours on two CPU cores. Meant for --slurm.
title: "Fig. 1: learning speed"
algos: [dqn, ddqn, dqv, dqvmax]
envs:
  Boxing: {target_score: 50}
  Pong: {target_score: 18}
  Enduro: {target_score: 300}
seeds: 5
n_timesteps: 1e7
preset: paper
variants:
  paper:
  ε from 0.5:
    algos: [dqn]
    exploration_initial_eps: 0.5
