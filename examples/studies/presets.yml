# The classic-control entries of DQV and DQV-Max beside the zoo's DQN, on seeds that tuning never saw.
# Cost: 60 runs, about 75 minutes on two cores.
title: The tuned entries beside the zoo's DQN
algos: [dqn, dqv, dqvmax]
settings: own
seeds: [201, 202, 203, 204, 205]

envs:
  CartPole-v1: {target_score: 195}
  Acrobot-v1: {target_score: -100}
  MountainCar-v0: {target_score: -130}
  Pendulum-v1:
    target_score: -250
    algos:
      dqn:  # The zoo has no entry for this task. These are its values for Acrobot.
        n_timesteps: 50000
        policy_kwargs: {net_arch: [256, 256]}
        learning_rate: 6.3e-4
        batch_size: 128
        buffer_size: 50000
        learning_starts: 0
        target_update_interval: 250
        train_freq: 4
        gradient_steps: -1
        exploration_fraction: 0.12
        exploration_final_eps: 0.1
      dqv:
      dqvmax:

evaluation: {every: 1e6, value_bias: false}  # only the final model counts
