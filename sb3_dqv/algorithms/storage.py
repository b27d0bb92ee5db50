"""Model and replay buffer files: what they must say of themselves, and clear errors when they do not."""

import contextlib
import json
import os
import pickle
import zipfile
from typing import Any

from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dqv.errors import FileFormatError, check_version
from sb3_dqv.files import PathOrStream
from sb3_dqv.replay.buffer import BUFFER_FORMAT

MODEL_FORMAT = 2  # 1 had no default_policy_kwargs, and fitted `center_images` once


def open_stored(path: PathOrStream, suffix: str) -> Any:
    if isinstance(path, str | os.PathLike):
        # In a zoo run, the model's name without its suffix is also a folder.
        return open(path if os.path.isfile(path) or os.fspath(path).endswith(suffix) else f"{os.fspath(path)}{suffix}", "rb")
    return contextlib.nullcontext(path)


def read_model_header(path: PathOrStream) -> dict[str, Any]:
    """The attributes of any SB3 model file as plain JSON. Nothing is unpickled."""
    with open_stored(path, ".zip") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"wrong checksum of {damaged}")
                header = json.loads(archive.read("data"))
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise FileFormatError(f"{path} is truncated, damaged or not a model file ({error}).") from error
    check_version(str(path), header.get("format_version", 0), MODEL_FORMAT)
    return header


def check_algorithm(path: PathOrStream, header: dict[str, Any], expected: str) -> None:
    found = header.get("algorithm")
    if found is None:
        module = header.get("policy_class", {}).get("__module__", "unknown")
        raise FileFormatError(f"{path} holds another algorithm's model (its policy is from {module}), not a {expected}.")
    if found != expected:
        raise FileFormatError(f"{path} holds a {found} model, not a {expected}. Load it with {found}.load().")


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
