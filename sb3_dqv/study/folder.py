"""
A study's folder.

``study.json`` lists the runs. Each has an ordinary zoo folder, to which the study adds ``run.json`` (its settings),
``model.json`` (what its model really had), ``episodes.csv``, ``value_bias.csv``, ``output.log``, and at the end
``result.json`` or ``error.txt``.
"""

import dataclasses
import hashlib
import importlib
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sb3_dqv import migrations
from sb3_dqv.documents import for_json, from_json
from sb3_dqv.errors import FileFormatError, check_version
from sb3_dqv.files import write_text
from sb3_dqv.study import arms

STUDY_FORMAT = 2
MANIFEST, SETTINGS, RESULT, ERROR = "study.json", "run.json", "result.json", "error.txt"
EPISODES, VALUE_BIAS, OUTPUT, MODEL_SETTINGS = "episodes.csv", "value_bias.csv", "output.log", "model.json"
EVALUATIONS = "evaluations.npz"  # the zoo's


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
    :param registration: The environment as it was registered; empty if that is not known
    :param hidden_masks: The kinds of action masks that the agent does not see
    :param tunes: It chooses its arm's grid point, and is not reported
    """

    algo: str
    env: str
    seed: int
    variant: str
    grid_point: str
    hyperparams: dict[str, Any]
    evaluation: dict[str, Any]
    implied: dict[str, Any]
    registration: dict[str, Any] = field(default_factory=dict)
    hidden_masks: list[str] = field(default_factory=list)
    tunes: bool = False

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Run":
        return cls(**migrations.study_run(stored))

    @property
    def arm(self) -> str:
        label = arms.label_of(self.algo)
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
        return self.changes_since(Run.of(read_json(file))) if file.exists() else []

    def changes_since(self, earlier: "Run") -> list[str]:
        saved, own = ({**run.hyperparams, **run.evaluation} for run in (earlier, self))
        if saved != own and earlier._meaning() == self._meaning():
            saved, own = earlier.evaluation, self.evaluation
        return [*_changes(saved, own), *self.changes_of_registration(earlier.registration)]

    def changes_of_registration(self, earlier: dict[str, Any]) -> list[str]:
        changes = _changes(earlier, self.registration) if earlier and self.registration else []
        return [f"{self.env}'s {change}" for change in changes]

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


def _changes(saved: dict[str, Any], own: dict[str, Any]) -> list[str]:
    differing = [name for name in sorted(saved.keys() | own.keys()) if saved.get(name) != own.get(name)]
    return [f"{name} was {saved.get(name)!r}, and is now {own.get(name)!r}" for name in differing]


def _begun_runs(root: Path) -> list[Run]:
    """Every run in the folder, whichever study file it came from."""
    trees = ("", "variants/*/", "grid/*/", "variants/*/grid/*/")
    found = ((file, Run.of(read_json(file))) for tree in trees for file in sorted(root.glob(f"{tree}*/*_*/{SETTINGS}")))
    return [run for file, run in found if run.folder(root) == file.parent]  # not a copy that the user has set aside


def _check_folders_differ(runs: list[Run]) -> None:
    """The zoo writes ``/`` as ``-``, and some file systems ignore letter case."""
    owners: dict[str, str] = {}
    for run in runs:
        if (other := owners.setdefault(run.env_name.lower(), run.env)) != run.env:
            raise ValueError(f"{other} and {run.env} would share their runs' folders. Register one under another name.")


@dataclass(frozen=True)
class Study:
    """
    :param runs: With tuning seeds, also those at grid points that will not be chosen, and so never run
    :param target_scores: By environment, the score whose first reaching the report times
    :param gym_packages: Modules that register environments and algorithms
    :param starts: By environment, where its arms start
    :param notes: By environment, what a reader must know of that
    :param score_ranges: By environment, the scores that count as 0 and as 1 in an aggregate
    """

    title: str
    runs: list[Run]
    target_scores: dict[str, float]
    gym_packages: list[str]
    starts: dict[str, arms.Start] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    score_ranges: dict[str, list[float]] = field(default_factory=dict)

    def notes_by_text(self) -> dict[str, list[str]]:
        """Each different note, with the environments that it holds for."""
        return {note: [env for env, own in self.notes.items() if own == note] for note in self.notes.values()}

    def claim(self, root: Path) -> "Study":
        """
        Add this study to the folder, unless one of its runs would be taken for the like of a run there that it is not.

        :return: The study as it runs there: each arm with the defaults that it began with
        """
        before = Study.open(root) if (root / MANIFEST).exists() else Study("", [], {}, [])
        planned = {run.cell: run for run in before.runs}
        study = dataclasses.replace(self, runs=[run.going_on_from(planned.get(run.cell)) for run in self.runs])
        cells, envs = {run.cell: run for run in study.runs}, {run.env: run for run in study.runs}
        begun = _begun_runs(root)
        _check_folders_differ([*begun, *study.runs])
        for there in (run for run in begun if run.env in envs):
            changes = envs[there.env].changes_of_registration(there.registration)
            if not changes and there.cell in cells:
                changes = cells[there.cell].changes_since(there)
            if changes:
                raise ValueError(
                    f"{there.folder(root)} holds a run with other settings: {'; '.join(changes)}. "
                    "Use another folder, or give new hyperparameters a variant of their own."
                )
            record = there.folder(root) / MODEL_SETTINGS
            newly_hidden = set(envs[there.env].hidden_masks) - set(there.hidden_masks)
            if newly_hidden and record.exists() and read_json(record).get("action masks"):
                raise ValueError(
                    f"{there.folder(root)} holds a run that obeyed action masks, which the zoo's algorithms cannot. "
                    "Use deepq as the baseline, or another folder, where no arm will see them."
                )
        for folder in (run.folder(root) for run in study.runs):
            if not (folder / SETTINGS).exists() and any(folder.glob("[!.]*")):
                raise ValueError(f"{folder} holds a run that no study made. Use another folder.")
        manifest = dataclasses.asdict(study)
        for name, by_env in dataclasses.asdict(dataclasses.replace(before, runs=[])).items():
            manifest[name] = by_env | manifest[name] if isinstance(by_env, dict) else manifest[name]
        write_json(root / MANIFEST, {"format_version": STUDY_FORMAT, **manifest})
        return study

    @classmethod
    def open(cls, root: Path) -> "Study":
        """The runs of the latest study file, and those that other files have begun in the folder."""
        if not (root / MANIFEST).is_file():
            raise FileNotFoundError(f"{root} is not a study's folder: it has no {MANIFEST}.")
        manifest = read_json(root / MANIFEST)
        check_version(str(root / MANIFEST), manifest["format_version"], STUDY_FORMAT)
        runs = {(run.cell, run.seed): run for run in map(Run.of, manifest["runs"])}
        cells = {run.cell: run for run in runs.values()}
        for run in _begun_runs(root):  # as the like of its cell, so that one with other settings stands out
            like = dataclasses.replace(cells.setdefault(run.cell, run), seed=run.seed, tunes=run.tunes)
            runs.setdefault((run.cell, run.seed), like)
        manifest = migrations.study_manifest(manifest, {run.env for run in runs.values()})
        starts = {env: arms.Start(**start) for env, start in manifest.pop("starts", {}).items()}
        del manifest["format_version"]
        return cls(**{**manifest, "runs": list(runs.values()), "starts": starts})

    @staticmethod
    def starts_in(root: Path) -> dict[str, arms.Start]:
        """Where the arms started on each environment that has a run in this folder."""
        begun = {run.env for run in _begun_runs(root)} if (root / MANIFEST).exists() else ()
        return {env: start for env, start in Study.open(root).starts.items() if env in begun} if begun else {}


def read_json(file: Path) -> dict[str, Any]:
    try:
        return from_json(file.read_bytes())
    except ValueError as error:
        raise FileFormatError(f"{file} is damaged ({error}).") from error


def write_json(file: Path, content: dict[str, Any]) -> None:
    write_text(file, json.dumps(for_json(content), indent=1) + "\n")
