"""Reading the trials that ``-optimize`` has stored."""

import json
import re
from pathlib import Path
from typing import Any

import optuna
import yaml
from optuna.storages.journal import JournalFileBackend

from sb3_dqv import settings
from sb3_dqv.documents import from_json

SQLITE = "sqlite:///"


def open_storage(storage: str) -> optuna.storages.BaseStorage:
    """A journal, a database's URL or an SQLite file. Optuna would create a file that is missing."""
    file = storage.removeprefix(SQLITE)
    if "://" not in file and not Path(file).is_file():
        raise FileNotFoundError(f"There is no Optuna {'journal' if file.endswith('.log') else 'database'} {file}.")
    try:
        if storage.endswith(".log"):
            return optuna.storages.JournalStorage(JournalFileBackend(storage))
        return optuna.storages.RDBStorage(storage if "://" in storage else SQLITE + storage, skip_table_creation=True)
    except Exception as error:
        raise ValueError(f"{storage} is not a storage of Optuna's: {str(error).splitlines()[0]}") from error


def entry_of(trial: optuna.trial.FrozenTrial) -> dict[str, Any] | None:
    """The whole entry that a trial of one of our algorithms ran with, if it could be stored."""
    return from_json(json.dumps(trial.user_attrs.get("entry")))


def best_entry(storage: str, study_name: str | None = None) -> str:
    """The best trial as a file for ``-conf``. The name may be left out if the storage has one study."""
    opened = open_storage(storage)
    names = optuna.get_all_study_names(opened)
    if not names:
        raise ValueError(f"{storage} holds no study.")
    if study_name is None and len(names) > 1:
        raise ValueError(f"{storage} holds several studies. Name one with --study-name: {', '.join(names)}")
    if study_name is not None and study_name not in names:
        raise settings.unknown("study", study_name, names)
    study = optuna.load_study(study_name=study_name or names[0], storage=opened)
    if not (complete := study.get_trials(states=[optuna.trial.TrialState.COMPLETE])):
        raise ValueError(f"No trial of the study {study.study_name!r} has finished.")
    trial = study.best_trial
    if (entry := entry_of(trial)) is None:
        raise ValueError(
            f"Trial {trial.number} is the best, with {trial.params}, but its whole entry is not stored: it is of one of the "
            f"zoo's own algorithms, or has Python objects. Train it with --trial-id {trial.number}."
        )
    in_command = re.search(r" --env[ =](\S+)", study.user_attrs.get("command", ""))
    env = trial.user_attrs.get("env") or (in_command[1] if in_command else "default")
    scores = ", ".join(f"{score:.6g}" for score in trial.user_attrs.get("scores", [trial.value]))
    header = f"# Trial {trial.number}, the best of {len(complete)} that finished, scored {scores}. Confirm it on new seeds."
    return f"{header}\n{yaml.safe_dump({env: entry})}"
