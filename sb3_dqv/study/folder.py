"""
A study's folder.

``study.json`` lists the runs. Each has an ordinary zoo folder, to which the study adds ``run.json`` (its settings),
``episodes.csv``, ``value_bias.csv``, ``output.log``, and at the end ``result.json`` or ``error.txt``.
"""

import dataclasses
import hashlib
import importlib
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_dqv import migrations
from sb3_dqv.algorithms import ALGORITHMS
from sb3_dqv.documents import for_json, from_json
from sb3_dqv.errors import FileFormatError, check_version
from sb3_dqv.files import write_text
from sb3_dqv.study import arms

STUDY_FORMAT = 2
MANIFEST, SETTINGS, RESULT, ERROR = "study.json", "run.json", "result.json", "error.txt"
EPISODES, VALUE_BIAS, OUTPUT = "episodes.csv", "value_bias.csv", "output.log"
# A report must name an arm alike with and without the module that registers a user's algorithm, so only ours have a label.
LABELS = {"qrdqn": "QR-DQN", **{name: cls.label for name, cls in ALGORITHMS.items() if cls.__module__.startswith("sb3_dqv.")}}


def import_packages(packages: list[str]) -> None:
    """Import modules, each given by its name or by a folder and its name."""
    for package in map(Path, packages):
        if package.is_absolute() and str(package.parent) not in sys.path:
            sys.path.append(str(package.parent))
        importlib.import_module(package.name)


def slug(name: str) -> str:
    """A name that is safe in any file system, and differs for different names."""
    safe = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
    return safe if safe == name else f"{safe or 'x'}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


@dataclass(frozen=True)
class Run:
    """
    One run of a study.

    :param variant: The variant's name; empty without variants
    :param grid_point: The grid's values, such as ``gamma=0.9``; empty without a grid
    :param hyperparams: The whole zoo entry
    :param evaluation: ``every``, ``episodes``, ``final_episodes`` and ``value_bias``
    :param implied: What our algorithms get where the entry is silent, in place of their defaults
    """

    algo: str
    env: str
    seed: int
    variant: str
    grid_point: str
    hyperparams: dict[str, Any]
    evaluation: dict[str, Any]
    implied: dict[str, Any]

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Run":
        return cls(**migrations.study_run(stored))

    @property
    def arm(self) -> str:
        label = LABELS.get(self.algo, self.algo.upper())
        return f"{label} ({self.variant})" if self.variant else label

    @property
    def cell(self) -> tuple[str, ...]:
        """What it shares with its other seeds."""
        return self.algo, self.env, self.variant, self.grid_point

    @property
    def env_name(self) -> str:
        return self.env.replace("/", "-")

    @property
    def n_timesteps(self) -> int:
        return self.hyperparams["n_timesteps"]

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.arm, self.env, self.grid_point, f"seed {self.seed}")))

    def folder(self, root: Path) -> Path:
        """The zoo counts runs from 1, so the ``--exp-id`` of a run is its seed plus 1."""
        for kind, name in (("variants", self.variant), ("grid", self.grid_point)):
            root = root / kind / slug(name) if name else root
        return root / self.algo / f"{self.env_name}_{self.seed + 1}"

    def differences(self, root: Path) -> list[str]:
        """The settings in which the run that is in this one's folder differs from it."""
        file = self.folder(root) / SETTINGS
        if not file.exists():
            return []
        there = Run.of(_read_json(file))
        saved, own = ({**run.hyperparams, **run.evaluation} for run in (there, self))
        if saved != own and there._meaning() == self._meaning():
            saved, own = there.evaluation, self.evaluation
        differing = [name for name in sorted(saved.keys() | own.keys()) if saved.get(name) != own.get(name)]
        return [f"{name} was {saved.get(name)!r}, and is now {own.get(name)!r}" for name in differing]

    def going_on_from(self, earlier: "Run | None") -> "Run":
        """This run with the defaults that its other seeds began with."""
        if earlier is None:
            return self
        entry = migrations.study_entry(self.hyperparams, earlier.hyperparams, earlier.implied)
        return dataclasses.replace(self, hyperparams=entry, implied=earlier.implied)

    def _meaning(self) -> dict[str, Any]:
        """Equal for two entries that differ only in what they spell out."""
        entry = arms.spelled_out(self.algo, self.hyperparams, self.implied)
        return {**entry, "policy_kwargs": arms.policy_kwargs_of(entry)}

    def status(self, root: Path) -> str:
        """``finished``, ``failed``, ``unfinished`` (running or interrupted) or ``waiting``."""
        signs = ((RESULT, "finished"), (ERROR, "failed"), (SETTINGS, "unfinished"))
        return next((status for file, status in signs if (self.folder(root) / file).exists()), "waiting")

    def error(self, root: Path) -> str:
        file = self.folder(root) / ERROR
        return file.read_text(encoding="utf-8").strip() if file.exists() else ""


@dataclass(frozen=True)
class Study:
    """
    :param target_scores: By environment, the score whose first reaching the report times
    :param gym_packages: Modules that register environments and algorithms
    """

    title: str
    runs: list[Run]
    target_scores: dict[str, float]
    gym_packages: list[str]

    def claim(self, root: Path) -> "Study":
        """
        Make ``root`` this study's folder, unless one of its runs would meet another's files there.

        :return: The study as it runs there: each arm with the defaults that it began with
        """
        earlier = {run.cell: run for run in Study.open(root).runs} if (root / MANIFEST).exists() else {}
        study = dataclasses.replace(self, runs=[run.going_on_from(earlier.get(run.cell)) for run in self.runs])
        for run in study.runs:
            folder = run.folder(root)
            if differences := run.differences(root):
                raise ValueError(
                    f"{folder} holds a run with other settings: {'; '.join(differences)}. "
                    "Use another folder, or give the new settings a variant of their own."
                )
            if not (folder / SETTINGS).exists() and any(folder.glob("[!.]*")):
                raise ValueError(f"{folder} holds a run that no study made. Use another folder.")
        write_json(root / MANIFEST, {"format_version": STUDY_FORMAT, **dataclasses.asdict(study)})
        return study

    @classmethod
    def open(cls, root: Path) -> "Study":
        if not (root / MANIFEST).is_file():
            raise FileNotFoundError(f"{root} is not a study's folder: it has no {MANIFEST}.")
        manifest = _read_json(root / MANIFEST)
        check_version(str(root / MANIFEST), manifest.pop("format_version"), STUDY_FORMAT)
        return cls(**{**manifest, "runs": [Run.of(run) for run in manifest["runs"]]})


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return from_json(file.read_bytes())
    except ValueError as error:
        raise FileFormatError(f"{file} is damaged ({error}).") from error


def write_json(file: Path, content: dict[str, Any]) -> None:
    write_text(file, json.dumps(for_json(content), indent=1) + "\n")
