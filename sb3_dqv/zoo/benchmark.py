"""Making ``rl_zoo3.benchmark`` work from any folder, and score our Atari agents by the no-op regime."""

import functools
import itertools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch as th
from huggingface_sb3 import EnvironmentName
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_model_path
from stable_baselines3.common.monitor import ResultsWriter

from sb3_dqv.algorithms import ALGORITHMS
from sb3_dqv.atari import evaluate_noop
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


def _call(command: list[Any]) -> int:
    """Stands in for ``subprocess.call(["python", "enjoy.py", ...])``, which needs a checkout of the zoo."""
    arguments = [getattr(word, "gym_id", word) for word in command[2:]]
    options = dict(itertools.pairwise(arguments))
    if options["--algo"] in ALGORITHMS and ExperimentManager.is_atari(options["--env"]):
        return _score_by_noop(options)
    if options["--algo"] not in ALGORITHMS and Path("enjoy.py").exists():
        return subprocess.call(command)
    enjoy = "import sb3_dqv.zoo; sb3_dqv.zoo.register(); from rl_zoo3.enjoy import enjoy; enjoy()"
    return subprocess.call([sys.executable, "-c", enjoy, *arguments])


def redirecting(get_trained_models: Any) -> Any:
    """The benchmark is a script without functions. Its call of ``get_trained_models`` is the one way into it."""

    @functools.wraps(get_trained_models)
    def wrapper(log_folder: str) -> dict[str, tuple[str, str]]:
        models, script = get_trained_models(log_folder), sys._getframe(1).f_globals
        if getattr(script.get("__spec__"), "name", None) == "rl_zoo3.benchmark":
            script["subprocess"] = SimpleNamespace(call=_call)
            for name, (algo, env_id) in models.items():
                if algo in ALGORITHMS:
                    models[name] = algo, EnvironmentName(env_id)  # it would look for "ALE/Pong-v5" in a subfolder
                    # It would report the scores that an earlier agent left there.
                    for stale in Path(script["args"].benchmark_dir, name).glob("*.monitor.csv"):
                        stale.unlink()
        return models

    return wrapper
