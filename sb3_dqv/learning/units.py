"""
Learning that does not depend on the rewards' unit, after PopArt (van Hasselt et al., 2016).

Each network ends in a level and a unit, which follow the mean and the spread of the targets. The layers before them
therefore work with numbers near 1, while targets, losses and values stay in the user's unit.
"""

from collections.abc import Iterable

import torch as th

from sb3_dqv.networks.value import ValueNetwork

UPDATES_PER_FIT = 25
SHARE = 0.05  # of each fit in the running statistics
MIN_UNIT = 2.0**-50  # a loss is divided by its square, which must leave room in float32 for far larger rewards
MAX_ERROR = 100  # in units. A larger one says that the unit lags, and would stay the highest priority for good.


def _reward_size(rewards: th.Tensor, otherwise: th.Tensor) -> th.Tensor:
    count = rewards.count_nonzero()
    return th.where(count > 0, (rewards.square().sum() / count).sqrt().clamp_min(MIN_UNIT), otherwise)


def for_priorities(errors: th.Tensor, unit: th.Tensor | None) -> th.Tensor:
    return errors if unit is None else (errors / unit).clamp(-MAX_ERROR, MAX_ERROR)


def start(networks: Iterable[ValueNetwork], rewards: th.Tensor) -> None:
    """
    Take the first rewards that are not zero for the unit. The values change with it, which is right: all that the
    networks have learnt from rewards of zero holds in any unit.
    """
    if rewards.any():
        for scale in (network.scale for network in networks if not network.scale.fitted):
            scale.unit.copy_(_reward_size(rewards, scale.unit))
            scale.reward_size.copy_(scale.unit)
            scale.fitted.fill_(1)


def follow(networks: list[ValueNetwork], rewards: th.Tensor, targets: th.Tensor) -> None:
    """Move the level and the unit of these networks toward those of a batch's targets. No value changes."""
    scale = networks[0].scale
    share = scale.fitted.reciprocal().clamp_min(SHARE)
    reward_size = scale.reward_size.square().lerp(_reward_size(rewards, scale.reward_size).square(), share).sqrt()
    level = scale.level.lerp(targets.mean(), share)
    # Where all values are alike, the errors still have the size of a reward.
    unit = scale.unit.square().lerp((targets - level).square().mean() + reward_size.square(), share).sqrt()
    unit, fitted = th.where(unit > 0, unit, scale.unit), scale.fitted + 1
    for network in networks:
        network.move_scale(level, unit)
        network.scale.reward_size.copy_(reward_size)
        network.scale.fitted.copy_(fitted)
