"""Measuring agents: the no-op regime, value bias, and the published scores to stand beside."""
