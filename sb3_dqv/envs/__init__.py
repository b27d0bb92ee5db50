"""What stands between a user's environment and an agent: Atari, MinAtar, action wrappers, masks and vector environments."""
