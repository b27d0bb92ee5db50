"""
The hyperparameter files that ship with the package.

The zoo's ``-conf`` takes a module name as well as a path, so each file in a subfolder is also offered as a module:
``hyperparams/paper/dqn.yml`` is ``sb3_dqv.presets.paper.dqn``.
"""

import sys
from pathlib import Path
from types import ModuleType

import yaml

FOLDER = Path(__file__).with_name("hyperparams")
BORROWED = {"deepq": "ddqn"}  # so that the two differ in their target alone
__path__: list[str] = []


def file_of(algo: str, preset: str = "") -> Path:
    return FOLDER / preset / f"{BORROWED.get(algo, algo)}.yml"


def are_ours(config: str) -> bool:
    """True if what ``-conf`` names ships with the package."""
    return config.startswith(f"{__name__}.") or Path(config).resolve().is_relative_to(FOLDER.resolve())


def names() -> set[str]:
    """The algorithms that have entries."""
    return {*BORROWED, *(file.stem for file in FOLDER.glob("*.yml"))}


def families() -> set[str]:
    """The names of the presets."""
    return {file.parent.name for file in FOLDER.glob("*/*.yml")}


def _offer(name: str, **attributes: object) -> None:
    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}")
    vars(module).update(attributes)


for _file in FOLDER.glob("*/*.yml"):
    _offer(_file.parent.name, __path__=[])
    for _algo in (_file.stem, *(algo for algo, lender in BORROWED.items() if lender == _file.stem)):
        _offer(f"{_file.parent.name}.{_algo}", hyperparams=yaml.safe_load(_file.read_bytes()))
