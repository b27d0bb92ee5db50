"""From a CSV file of transitions to an ONNX file. It needs `pip install 'sb3-dqv[onnx]'`.

The file has the columns action, reward, terminated and truncated, and for each feature NAME also next_NAME. Without one, the
script first logs a poor controller on CartPole.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd

from sb3_dqv import DQVMax


def log_cartpole(file):
    env, rng, rows = gym.make("CartPole-v1"), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    for _ in range(20_000):
        action = int(obs[2] + 0.2 * obs[3] > 0) if rng.random() < 0.3 else rng.integers(2)
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append([*obs, *after, action, reward, terminated, truncated])
        obs = env.reset()[0] if terminated or truncated else after
    names = ["x", "speed", "angle", "spin"]
    columns = [*names, *(f"next_{name}" for name in names), "action", "reward", "terminated", "truncated"]
    pd.DataFrame(rows, columns=columns).to_csv(file, index=False)
    return file


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("csv", nargs="?", type=Path)
parser.add_argument("--updates", type=int, default=10_000)
args = parser.parse_args()

log = pd.read_csv(args.csv or log_cartpole("cartpole-log.csv"))
features = [name for name in log if f"next_{name}" in log]
observation_space, action_space = (
    gym.spaces.Box(-np.inf, np.inf, (len(features),)),
    gym.spaces.Discrete(int(log["action"].max()) + 1),
)

model = DQVMax.from_spaces(observation_space, action_space, buffer_size=len(log), seed=0)
model.add_transitions(
    observations=log[features],
    actions=log["action"],
    rewards=log["reward"],
    next_observations=log[[f"next_{name}" for name in features]],
    terminations=log["terminated"],
    truncations=log["truncated"],
)
model.learn_offline(args.updates, progress_bar=True).export("agent.onnx")

agent = onnxruntime.InferenceSession("agent.onnx")  # this needs neither PyTorch nor sb3-dqv
actions, q_values = agent.run(None, {"observation": log[features].to_numpy(np.float32)})
print(f"agent.onnx agrees with {np.mean(actions == log['action']):.0%} of the log's actions")
