"""One gradient update, made fast. Nothing here knows an algorithm: the targets are passed in."""

from sb3_dqv.networks import is_plain
from sb3_dqv.policies import DQVPolicy
from sb3_dqv.update.graphs import GraphUpdater
from sb3_dqv.update.updater import Targets, Updater


def make_updater(policy: DQVPolicy, targets: Targets) -> Updater:
    """The fastest updater that is right for these networks on their device."""
    graphs = policy.device.type == "cuda" and all(map(is_plain, policy.children()))
    hooked = any(parameter._backward_hooks for parameter in policy.parameters())  # a replay would skip them
    return (GraphUpdater if graphs and not hooked else Updater)(policy, targets)
