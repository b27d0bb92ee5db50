"""Train in instalments: each start of this script goes on from where the last one ended."""

import argparse
from pathlib import Path

from sb3_dqv import DQV

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=float, default=2e4)
args = parser.parse_args()

folder = Path("runs/resume")
if (folder / "model.zip").exists():
    model = DQV.load(folder / "model", env="CartPole-v1")
    model.load_replay_buffer(folder / "buffer")
else:
    model = DQV("MlpPolicy", "CartPole-v1", exploration_steps=10_000, seed=0)

model.learn(args.steps, reset_num_timesteps=False)
model.save_replay_buffer(folder / "buffer")
model.save(folder / "model")
print(f"{model.num_timesteps} steps so far; ε is {model.exploration_rate:.3f}")
