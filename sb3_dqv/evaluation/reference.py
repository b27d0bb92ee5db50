"""Table I of the DQV paper. Its DQN, DDQN, random and human columns come from the DQN and Double DQN papers."""

import gymnasium as gym

from sb3_dqv.envs.atari import is_atari_name, resolve_atari

COLUMNS = ("Random", "Human", "DQN", "DDQN", "DQV", "DQV-Max")
MISPRINT = "Table I prints 1000131.00 for DQV-Max on Crazy Climber. That contradicts the paper's text, so it is left out."

# By ALE's name for each game.
TABLE_I: dict[str, tuple[float | None, ...]] = {
    "asteroids": (719.10, 13156.70, 1629.33, 930.60, 1445.40, 1846.08),
    "bank_heist": (14.20, 734.40, 429.67, 728.30, 1236.50, 1118.28),
    "boxing": (0.10, 4.30, 71.83, 81.70, 78.66, 80.15),
    "crazy_climber": (10780.50, 35410.50, 114103.33, 101874.00, 108600.00, None),
    "enduro": (0.00, 309.60, 301.77, 319.50, 829.33, 875.64),
    "fishing_derby": (-91.70, 5.50, -0.80, 20.30, 1.12, 20.42),
    "frostbite": (65.20, 4334.70, 328.33, 241.50, 271.86, 281.36),
    "gopher": (257.60, 2321.00, 8520.00, 8215.40, 8230.30, 7940.00),
    "ice_hockey": (-11.20, 0.90, -1.60, -2.40, -1.88, -1.12),
    "jamesbond": (29.00, 406.70, 576.67, 438.00, 372.41, 440.80),
    "montezuma_revenge": (0.00, 4366.70, 0.00, 0.00, 0.00, 0.00),
    "ms_pacman": (307.30, 15693.40, 2311.00, 3210.00, 3590.00, 3390.00),
    "pong": (-20.70, 9.30, 18.90, 21.00, 21.00, 21.00),
    "road_runner": (11.50, 7845.00, 18256.67, 48377.00, 39290.00, 20700.00),
    "zaxxon": (32.50, 9173.30, 4976.67, 10182.00, 10950.00, 8487.00),
}


def table_row(env_id: str) -> dict[str, float | None] | None:
    """Table I's scores for a game in any spelling, or None if the table does not have it."""
    row = TABLE_I.get(gym.spec(resolve_atari(env_id)[0]).kwargs["game"]) if is_atari_name(env_id) else None
    return None if row is None else dict(zip(COLUMNS, row, strict=True))


def human_normalized(env_id: str, score: float) -> float | None:
    """A score on the scale where Table I's random player has 0 and its human 1."""
    row = table_row(env_id)
    return None if row is None else (score - row["Random"]) / (row["Human"] - row["Random"])  # type: ignore[operator]
