# The paper's Atari settings, which are Nature DQN's but for the first ε. The budget of 10M steps is ours.
# python -m rl_zoo3.train --algo dqvmax --env PongNoFrameskip-v4 -conf sb3_dqv.presets.paper.dqvmax
atari:
  env_wrapper:
    - sb3_dqv.AtariWrapper
  policy: CnnPolicy
  n_timesteps: 10000000
  buffer_size: 1000000
  learning_starts: 50000
  batch_size: 32
  train_freq: 4
  gradient_steps: 1
  gamma: 0.99
  target_update_interval: 10000
  exploration_initial_eps: 0.5
  exploration_final_eps: 0.1
  exploration_steps: 1000000
  loss: huber
  scale_rewards: false
  precision: float32
  learning_rate: 2.5e-4
  max_grad_norm: .inf
  # eps is 0.01 / 32², for a loss that is a batch mean. RMSpropTFLike adds it inside the square root, as DeepMind does.
  policy_kwargs: "dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(alpha=0.95, eps=9.765625e-6, centered=True), he_init=False, center_images=False)"
