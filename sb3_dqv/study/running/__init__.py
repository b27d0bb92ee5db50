"""Training the runs of a study, on this machine or on Slurm."""
