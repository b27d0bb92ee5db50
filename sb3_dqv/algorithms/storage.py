"""Model and replay buffer files: what they say of themselves, and clear errors when they are not what was asked for."""

import contextlib
import copy
import io
import json
import os
import pickle
import warnings
import zipfile
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import json_to_data, load_from_zip_file
from stable_baselines3.common.utils import get_system_info

from sb3_dqv import migrations, settings
from sb3_dqv.errors import FileFormatError, check_version
from sb3_dqv.files import PathOrStream, atomic_write
from sb3_dqv.replay.buffer import BUFFER_FORMAT

MODEL_FORMAT = 3
EQUATIONS = {"targets", "q_loss", "offline_q_loss", "v_loss", "target_of", "has_v"}


def open_stored(path: PathOrStream, suffix: str) -> Any:
    if isinstance(path, str | os.PathLike):
        # In a zoo run, the model's name without its suffix is also a folder.
        return open(path if os.path.isfile(path) or os.fspath(path).endswith(suffix) else f"{os.fspath(path)}{suffix}", "rb")
    return contextlib.nullcontext(path)


def _read_archive(path: PathOrStream, suffixes: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The attributes as JSON in today's format, and the members whose names end so."""
    with open_stored(path, ".zip") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = json.loads(archive.read("data"))
                members = {name: archive.read(name) for name in archive.namelist() if name.endswith(suffixes)}
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise FileFormatError(f"{path} is truncated, damaged or not a model file ({error}).") from error
    check_version(str(path), header.get("format_version", 0), MODEL_FORMAT)
    return migrations.model_header(header), members


def read_model_header(path: PathOrStream) -> dict[str, Any]:
    """The attributes of any SB3 model file as plain JSON. Nothing is unpickled."""
    return _read_archive(path, (".pth",))[0]  # reading the weights checks their checksums


def read_attribute(path: PathOrStream, name: str) -> Any:
    """One attribute of a model file, or None."""
    return json_to_data(json.dumps({name: _read_archive(path, ())[0].get(name)})).get(name)


def read_model(
    path: PathOrStream, cls: Any, device: th.device, custom_objects: dict[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any], str]:
    """
    A model's attributes, its PyTorch states by name, and the description of the system that saved it.

    SB3's reader refuses states that hold anything but tensors, such as a NumPy number among an optimiser's arguments.
    That protects nobody here, since the attributes beside them are pickles.
    """
    header, members = _read_archive(path, (".pth", "system_info.txt"))
    check_algorithm(path, header, cls)
    system = members.pop("system_info.txt", b"").decode()
    states = {
        name.removesuffix(".pth"): th.load(io.BytesIO(data), device, weights_only=False) for name, data in members.items()
    }
    return json_to_data(json.dumps(header), custom_objects), states, system


def read_parameters(path: PathOrStream, device: th.device | str) -> dict[str, Any]:
    """The PyTorch states of any SB3 model file. They may hold tensors and NumPy's numbers, but no code."""
    makers = [example.__reduce__()[0] for example in (np.float32(0), np.empty(0))]
    of_numpy = [*makers, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}]
    with th.serialization.safe_globals(of_numpy), open_stored(path, ".zip") as file:  # type: ignore[arg-type]
        return load_from_zip_file(file, load_data=False, device=device)[1]


def identity(cls: Any) -> dict[str, Any]:
    """What a file says of the class that wrote it: its name, and that of the class that last changed the equations."""
    author = next(base for base in cls.__mro__ if EQUATIONS & vars(base).keys())
    return {"format_version": MODEL_FORMAT, "algorithm": cls.algorithm, "equations": author.__name__}


def check_algorithm(path: PathOrStream, header: dict[str, Any], cls: Any) -> None:
    """A class takes its own files and its bases'. It takes a subclass's with a warning, if the equations are the same."""
    found, expected = header.get("algorithm"), cls.algorithm
    if found is None:
        module = header.get("policy_class", {}).get("__module__", "unknown")
        raise FileFormatError(f"{path} holds another algorithm's model (its policy is from {module}), not a {expected}.")
    if found in (getattr(base, "algorithm", None) for base in cls.__mro__):
        return
    if header["equations"] != identity(cls)["equations"]:
        raise FileFormatError(f"{path} holds a {found} model, not a {expected}. Load it with {found}.load().")
    warnings.warn(
        f"{path} holds a {found} model. As a {expected} it has the same equations, but no other code of {found}.", stacklevel=4
    )


def checked_overrides(
    saved: dict[str, Any], kwargs: dict[str, Any], custom_objects: dict[str, Any] | None, arguments: dict[str, Any]
) -> dict[str, Any]:
    """The attributes that a call of ``load`` sets, by keyword or through ``custom_objects``."""
    known = {*saved, *arguments, "replay_buffer"}
    for name in kwargs.keys() - known:
        raise settings.unknown("hyperparameter", name, known)
    if kwargs.get("policy_kwargs", saved["policy_kwargs"]) != saved["policy_kwargs"]:
        raise ValueError(f"policy_kwargs cannot change: they are {saved['policy_kwargs']}, not {kwargs['policy_kwargs']}.")
    given = {**{name: value for name, value in (custom_objects or {}).items() if name in arguments}, **kwargs}
    if "v_learning_rate" in given:
        given["v_rate_is_ours"] = False
    if "stats_window_size" in given:
        given["_stats_window_size"] = given.pop("stats_window_size")
    return {**dict.fromkeys(settings.displaced_by(given, saved["v_rate_is_ours"])), **given}


def print_systems(saved: str) -> None:
    print("== CURRENT SYSTEM INFO ==")
    get_system_info()
    print(f"== SAVED MODEL SYSTEM INFO ==\n{saved}")


def without_compile_prefixes(state_dict: dict[str, Any]) -> dict[str, Any]:
    """``torch.compile`` puts a module's weights under another name, which a loaded model would not know."""
    renamed = copy.copy(state_dict)  # keeps the layers' version numbers
    renamed.clear()
    renamed.update({name.replace("_orig_mod.", ""): value for name, value in state_dict.items()})
    return renamed


def write_buffer(path: PathOrStream, buffer: ReplayBuffer, moment: tuple[str, int, int]) -> None:
    vars(buffer).update(format_version=BUFFER_FORMAT, moment=moment)
    with atomic_write(path, ".pkl") as file:
        cloudpickle.dump(buffer, file, protocol=5)  # its class may come from a script or a zoo configuration


def read_buffer(path: PathOrStream) -> ReplayBuffer:
    with open_stored(path, ".pkl") as file:
        try:
            buffer = pickle.load(file)
        except (pickle.UnpicklingError, EOFError) as error:
            raise FileFormatError(f"{path} is truncated, damaged or not a replay buffer ({error}).") from error
    if not isinstance(buffer, ReplayBuffer):
        raise FileFormatError(f"{path} holds a {type(buffer).__name__}, not a replay buffer.")
    check_version(str(path), getattr(buffer, "format_version", 0), BUFFER_FORMAT)
    return buffer
