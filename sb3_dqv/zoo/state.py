"""
The latest complete state of a zoo run: model, replay buffer and normalisation statistics, under the zoo's usual names.

Three files cannot be replaced in one step. So they are written to a draft folder, and renaming that folder commits
them all. They then move to their places, and whoever resumes the run finishes a move that a kill cut short.
"""

import contextlib
import shutil
from pathlib import Path

import cloudpickle

from sb3_dqv.algorithms import ValueAlgorithm
from sb3_dqv.files import atomic_write

BUFFER = "replay_buffer.pkl"
DRAFT, READY = ".state-draft", ".state-ready"


def save_state(model: ValueAlgorithm, folder: Path, env_name: str) -> None:
    """Replace the state in a run's folder. If this fails, the earlier state stays."""
    finish_move(folder)
    draft = folder / DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        model.save(draft / f"{env_name}.zip")
        model.save_replay_buffer(draft / BUFFER)
        if (normalizer := model.get_vec_normalize_env()) is not None:
            with atomic_write(draft / env_name / "vecnormalize.pkl") as file:
                cloudpickle.dump(normalizer, file)
        draft.rename(folder / READY)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    finish_move(folder)


def finish_move(folder: Path) -> None:
    """Put a committed state in its place. The model goes first, so that there is something to give to ``-i``."""
    ready = folder / READY
    for file in [*ready.glob("*.zip"), *ready.rglob("*.pkl")]:
        with contextlib.suppress(FileNotFoundError):  # the run is alive, and was quicker
            file.replace(folder / file.relative_to(ready))
    shutil.rmtree(ready, ignore_errors=True)
