# Table I of the DQV paper: final scores on 15 games under the no-op regime.
# Cost: 60 runs of 10M steps, each about 30 hours on two CPU cores and up to 2 GB of frames. Meant for --slurm.
title: Table I
algos: [dqn, ddqn, dqv, dqvmax]
envs:
  [Asteroids, BankHeist, Boxing, CrazyClimber, Enduro, FishingDerby, Frostbite, Gopher, IceHockey, Jamesbond,
   MontezumaRevenge, MsPacman, Pong, RoadRunner, Zaxxon]
seeds: 1
n_timesteps: 1e7
preset: paper
