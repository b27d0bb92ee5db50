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
__path__: list[str] = []


def _offer(name: str, **attributes: object) -> None:
    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}")
    vars(module).update(attributes)


for _file in FOLDER.glob("*/*.yml"):
    _offer(_file.parent.name, __path__=[])
    _offer(f"{_file.parent.name}.{_file.stem}", hyperparams=yaml.safe_load(_file.read_bytes()))
