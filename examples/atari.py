"""Train DQV-Max on an Atari game, and score it as the paper does."""

import argparse

from sb3_dqv import DQVMax, evaluate_noop, make_atari_env

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--game", default="Pong")
parser.add_argument("--steps", type=float, default=1e7)
parser.add_argument("--games", type=int, default=30, help="for the evaluation")
args = parser.parse_args()

model = DQVMax("CnnPolicy", make_atari_env(args.game), seed=0, verbose=1).learn(args.steps)
model.save(f"runs/dqvmax-{args.game}")
evaluate_noop(model, args.game, args.games)
