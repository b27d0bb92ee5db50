# Fig. 3 of the DQV paper: DQV's six architectures, on the five games that the paper's text names and on Ms. Pac-Man.
# Cost: 180 runs of 10M steps, each about 30 hours on two CPU cores (tiny: 10). Meant for --slurm.
title: "Fig. 3: architectures"
algos: [dqv]
envs: [BankHeist, Boxing, CrazyClimber, Enduro, MsPacman, Pong]
seeds: 5
n_timesteps: 1e7
preset: paper
variants:  # policy_kwargs are merged with the preset's, which name the optimiser
  separate: {policy_kwargs: {architecture: separate}}
  hard: {policy_kwargs: {architecture: hard}}
  dueling-1st: {policy_kwargs: {architecture: dueling-1st}}
  dueling-2nd: {policy_kwargs: {architecture: dueling-2nd}}
  dueling-3rd: {policy_kwargs: {architecture: dueling-3rd}}
  tiny: {policy_kwargs: {architecture: tiny}}
