"""
All that exists only so that files of earlier releases open whole. It works on plain data, and imports nothing of ours.

- Models: format 2 added the policy's default arguments, and 3 the clock, the reward scale and who has the equations.
- Policies: format 2 allows several target copies.
- Buffers: format 2 may take its discount from the model.
- Study folders: format 2 records the settings that its entries leave unsaid, and gives all arms one entry.
"""

import importlib
import math
import sys
from types import ModuleType
from typing import Any

import torch as th

# Pickles name a class by its module: old module -> new module -> names, or an old and a new name.
MOVED: dict[str, dict[str, tuple[str | tuple[str, str], ...]]] = {
    "centering": {"networks.centering": ("Centering",)},
    "networks": {
        "networks.architectures": ("ConvStack", "SmallCNN", "TinyCNN", "MicroCNN", "PooledCNN"),
        "networks.heads": ("AdvantageHead",),
        "networks.value": ("ValueNetwork",),
    },
    "study.foreign": {"networks.blueprint": ("CenteredExtractor",)},
    "algorithms.resuming": {"algorithms.clock": (("_Fading", "Fading"),)},
    "atari": {"envs.atari": ("AtariWrapper", "make_atari_env"), "evaluation.noop": ("NoopResult", "evaluate_noop")},
    "atari.env": {"envs.atari": ("AtariWrapper", "make_atari_env", "_Emulator")},
    "atari.evaluation": {"evaluation.noop": ("NoopResult", "RandomActions")},
    "masks": {"envs.masks": ("VecActionMasks",), "envs.last_state": ("RecordFinalMask",)},
    "wrappers": {"envs.actions": ("DiscretizeBox", "FlattenMultiDiscrete")},
    "value_bias": {"evaluation.value_bias": ("ValueBias", "ValueBiasCallback")},
}


def _finder(old_module: str) -> Any:
    def find(name: str) -> Any:
        for module, names in MOVED[old_module].items():
            for old, new in (entry if isinstance(entry, tuple) else (entry, entry) for entry in names):
                if old == name:
                    return getattr(importlib.import_module(f"sb3_dqv.{module}"), new)
        raise AttributeError(f"module 'sb3_dqv.{old_module}' has no attribute {name!r}")

    return find


def answer_to_old_paths() -> None:
    """Let any unpickler find moved classes, SB3's own ``DQN.load`` included. Call it once the package is imported."""
    for old_module in MOVED:
        name = f"sb3_dqv.{old_module}"
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).setdefault("__path__", [])
        vars(module)["__getattr__"] = _finder(old_module)


def model_header(header: dict[str, Any]) -> dict[str, Any]:
    """The JSON of a model's attributes in today's format. That of other algorithms' files stays as it is."""
    if header.get("format_version") not in (1, 2):
        return header
    old = dict(header)
    defaults = old.pop("default_policy_kwargs", {})  # a pickled dict also lists its keys
    line, budget, steps = old.pop("_progress_line", (0, 1.0, 1)), old.pop("_first_budget", 1), old["exploration_steps"]
    ramps = dict.fromkeys(("learning_rate", "v_learning_rate", "priority_beta"), line)
    return {
        "equations": old["algorithm"],
        "v_rate_is_ours": old["v_learning_rate"] == old["learning_rate"],  # then V had no rate of its own
        "chosen_policy_kwargs": {name: value for name, value in defaults.items() if name not in old["policy_kwargs"]},
        "clock": {
            "run_id": old.pop("_run_id", ""),
            "ramps": {**ramps, "exploration": (0, 1.0, budget if steps is None else steps)},
            "refill_until": old.pop("_refill_until", 0),
        },
        "_rollout": {"steps": old.pop("_rollout_steps", 0), "episodes": old.pop("_rollout_episodes", 0)},
        **{"scale_rewards": False, "precision": "float32", "chosen_precision": "float32", "schedule_steps": None},
        **old,
    }


def policy_arguments(saved: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(saved["data"])
    if saved["format_version"] == 1:
        arguments["target_of"] = (arguments.pop("target"),)
    return arguments


def upgrade_centering(state_dict: dict[str, Any], prefix: str) -> None:
    """Model format 1 took the statistics once, and said so with a flag. They stay fixed."""
    if (fitted := state_dict.get(f"{prefix}fitted")) is not None and fitted.dtype == th.bool:
        state_dict[f"{prefix}fitted"] = th.where(fitted, math.inf, 0.0)


def buffer_state(state: dict[str, Any]) -> dict[str, Any]:
    if state["format_version"] > 1:
        return state
    # Format 1 ended a return at an episode's end only once the next row came.
    upgraded = {**state, "follows_model": False, "continues": state["continues"] & ~state["dones"]}
    del upgraded["channels_last"]
    return upgraded


def study_run(stored: dict[str, Any]) -> dict[str, Any]:
    """A folder of format 1 goes on with the defaults that the classes had then, so that its runs stay comparable."""
    networks = {"he_init": False, "center_images": False, "layer_norm": False}
    implied = {
        "policy_kwargs": networks,
        "scale_rewards": False,
        "batch_size": 32,
        "precision": "float32",
        "lr_final_fraction": 1.0,
    }
    return stored if "implied" in stored else {"implied": implied, "hidden_masks": ["info"], **stored}


def study_manifest(stored: dict[str, Any], envs: set[str]) -> dict[str, Any]:
    """In format 1 each arm started from its own entry, and no agent read masks from ``info``."""
    if stored["format_version"] > 1:
        return stored
    return {**stored, "starts": {env: {"asked": None, "lender": "own", "hidden_masks": ["info"]} for env in envs}}


def study_entry(new: dict[str, Any], stored: dict[str, Any], implied: dict[str, Any]) -> dict[str, Any]:
    """The entry that the same study file gave in format 1, if the stored one is of that time."""
    if implied != study_run({})["implied"]:
        return new
    entry = dict(new)
    if "v_learning_rate" in stored:  # a study's learning_rate did not displace the rate that our entry gives V
        entry.setdefault("v_learning_rate", stored["v_learning_rate"])
    if str(stored.get("policy_kwargs")).replace("'pooled', advantage_head=True,", "'pooled',") == new.get("policy_kwargs"):
        entry["policy_kwargs"] = stored["policy_kwargs"]  # DQV-Max's cpu preset had that head
    return entry
