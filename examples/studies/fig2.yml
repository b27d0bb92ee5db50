# Fig. 2 of the DQV paper: value estimates against the return that the finished agent collects.
# Cost: 40 runs of 10M steps, each about 30 hours on two CPU cores. Meant for --slurm.
title: "Fig. 2: value estimates"
algos: [dqn, ddqn, dqv, dqvmax]
envs: [Pong, Enduro]
seeds: 5
n_timesteps: 1e7
preset: paper
evaluation:
  every: 2e5
  episodes: 3
