"""Scoring agents for ``rl_zoo3.benchmark``: from any folder, and our Atari agents by the no-op regime."""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch as th
from huggingface_sb3 import EnvironmentName
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_model_path
from stable_baselines3.common.monitor import ResultsWriter

from sb3_dqv.algorithms import ALGORITHMS
from sb3_dqv.evaluation.noop import evaluate_noop
from sb3_dqv.zoo.runs import SavedAgent


def _score_by_noop(options: dict[str, Any]) -> int:
    """Write the Monitor file that the benchmark expects of ``enjoy``."""
    env_id = options["--env"]
    th.set_num_threads(max(int(options["--num-threads"]), 1))
    try:
        agent = SavedAgent.find(Path(get_model_path(0, options["-f"], options["--algo"], EnvironmentName(env_id))[1]))
        result = evaluate_noop(agent.load(), env_id, seed=int(options["--seed"]), env_kwargs=agent.env_kwargs)
    except (OSError, ValueError) as error:  # the benchmark goes on to the next agent
        print(error, file=sys.stderr)
        return 1
    writer = ResultsWriter(str(Path(options["--reward-log"], "0")), header={"t_start": 0, "env_id": env_id})
    for game, (score, steps) in enumerate(zip(result.scores, result.steps, strict=True)):
        writer.write_row({"r": score, "l": steps, "t": game})
    writer.close()
    return 0


def score(command: list[Any]) -> int:
    """Stands in for ``subprocess.call(["python", "enjoy.py", ...])``, which needs a checkout of the zoo."""
    arguments = [getattr(word, "gym_id", word) for word in command[2:]]
    options = dict(itertools.pairwise(arguments))
    if options["--algo"] in ALGORITHMS and ExperimentManager.is_atari(options["--env"]):
        return _score_by_noop(options)
    if options["--algo"] not in ALGORITHMS and Path("enjoy.py").exists():
        return subprocess.call(command)
    if (cls := ALGORITHMS.get(options["--algo"])) and cls.__module__ != "__main__":
        arguments += ["--gym-packages", cls.__module__]  # a user's algorithm is registered by its module
    enjoy = "import sb3_dqv.zoo; sb3_dqv.zoo.register(); from rl_zoo3.enjoy import enjoy; enjoy()"
    return subprocess.call([sys.executable, "-c", enjoy, *arguments])


def clear_scores(folder: Path) -> None:
    """Remove an earlier benchmark's scores, with their folder. Files of the user's own move to a folder beside it."""
    for file in folder.glob("*monitor.csv"):
        file.unlink()
    if any(folder.glob("*")):
        folder.rename(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=folder.parent))
    elif folder.is_dir():
        folder.rmdir()
