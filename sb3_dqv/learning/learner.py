"""One update: the targets, the losses, and a step of Q and of V."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from torch import nn

from sb3_dqv.learning import cpu, precision, units
from sb3_dqv.learning.batch import Batch, as_column
from sb3_dqv.learning.reference import Backend, Descent, weights_of
from sb3_dqv.networks.heads import OutputScale
from sb3_dqv.policies import DQVPolicy

Network = Callable[[Any], th.Tensor]


class Networks:
    """A policy's networks by name, as functions from states to values: (batch, n_actions) for Q, and (batch, 1) for V."""

    q_net: Network
    v_net: Network
    q_net_target: Network
    v_net_target: Network

    def __init__(self, policy: DQVPolicy, run: Callable[[nn.Module, Any], th.Tensor]) -> None:
        self._policy, self._run = policy, run

    def __getattr__(self, name: str) -> Network:
        if (network := getattr(self._policy, name, None)) is None:
            raise AttributeError(f"There is no network {name!r}. A target copy exists only for what `target_of` names.")
        return partial(self._run, network)


class Rule(Protocol):
    """What a learner needs of an algorithm. It reads all of it anew at each update."""

    policy: DQVPolicy
    gamma: float
    max_grad_norm: float
    scale_rewards: bool
    advantage_learning: float
    chosen_precision: str
    _n_updates: int

    def targets(self, nets: Networks, batch: Batch) -> Any: ...
    def q_loss(self, values: th.Tensor, targets: th.Tensor, batch: Batch) -> th.Tensor: ...
    def v_loss(self, values: th.Tensor, targets: th.Tensor, batch: Batch) -> th.Tensor: ...


class _Fit(NamedTuple):
    name: str
    network: nn.Module
    optimizer: th.optim.Optimizer
    loss: Callable[[th.Tensor, th.Tensor, Batch], th.Tensor]


def _trained(policy: DQVPolicy) -> list[nn.Module]:
    return [policy.q_net, policy.v_net] if policy.with_v else [policy.q_net]


def _scaled(policy: DQVPolicy, *names: str) -> list[Any]:
    networks = (getattr(policy, name, None) for name in names)
    return [network for network in networks if isinstance(getattr(network, "scale", None), OutputScale)]


def _advantage_term(rule: Rule, q: th.Tensor, batch: Batch) -> th.Tensor:
    """What advantage learning (Bellemare et al., 2016) adds to Q's target, clipped as by Vieillard et al. (2020)."""
    lowest = -1 if batch.unit is None else -rule.policy.q_net.scale.reward_size
    return rule.advantage_learning * batch.advantages(q).clamp_min(lowest)


class Learner:
    """
    Trains a policy's networks by an algorithm's rule. It holds nothing that a saved model would need.

    :param device: Where the networks are, which decides the ``backend``
    """

    def __init__(self, device: th.device) -> None:
        self.backend: Backend = cpu.choose() if device.type == "cpu" else Backend()
        self.device, self._has_unit = device, False
        self.wanted_precision = ""  # at the latest choice
        self._mean = th.empty(0)
        self._sharing: tuple[Any, bool] = (None, False)
        self._unread: dict[str, list[tuple[th.Tensor, th.Tensor, th.Tensor, th.Tensor | None]]] = {"q": [], "v": []}

    @property
    def n_unread(self) -> int:
        return len(self._unread["q"])

    def choose_precision(self, wanted: str, policy: DQVPolicy) -> str:
        self.wanted_precision = wanted
        if wanted != "auto":
            return wanted
        backend, space = self.backend, policy.observation_space
        gains = backend.can_use_bfloat16(policy.device) and precision.gains_from_bfloat16(policy.q_net, space)
        # A user's own code may rely on one type, as gradient checkpointing does.
        return "bfloat16" if gains and all(map(backend.knows, _trained(policy))) else "float32"

    def weights_were_replaced(self, policy: DQVPolicy) -> None:
        """Fused optimisers take for granted that their statistics lie in memory as their weights do. A file's may not."""
        self._has_unit = False
        for optimizer in (policy.optimizer, getattr(policy, "v_optimizer", policy.optimizer)):
            for weight, state in getattr(optimizer, "state", {}).items():
                for name, value in state.items() if isinstance(weight, th.Tensor) else ():
                    if isinstance(value, th.Tensor) and value.shape == weight.shape and value.stride() != weight.stride():
                        state[name] = th.empty_like(weight, dtype=value.dtype).copy_(value)

    def values(self, policy: DQVPolicy, network: nn.Module, obs: Any) -> np.ndarray:
        """A network's outputs for acting or for the user, which are always computed in float32."""
        if policy.training or network.training:
            policy.set_training_mode(False)
        return self.backend.values(network, obs, self.device)

    def update(self, rule: Rule, samples: Any, q_loss: Callable[..., th.Tensor] | None = None) -> Callable[[], th.Tensor]:
        """
        Take one step of Q and one of V on samples from any SB3 replay buffer.

        :param q_loss: In place of the rule's
        :return: A function that gives Q's TD errors, in the unit that the networks work in
        """
        return self.backend.run(self._update, rule, samples, q_loss)

    def _update(self, rule: Rule, samples: Any, q_loss: Callable[..., th.Tensor] | None) -> Callable[[], th.Tensor]:
        policy, backend = rule.policy, self.backend
        scale = getattr(policy.q_net, "scale", None) if rule.scale_rewards else None  # a user's own network may have none
        unit = scale.unit if isinstance(scale, OutputScale) else None
        fits_units = unit is not None and self._prepare_units(rule, samples.rewards)
        batch = Batch.of(samples, rule.gamma, int(policy.action_space.start), unit)
        if policy.training:  # targets use no dropout, and must not move batch-norm statistics
            policy.set_training_mode(False)
        with th.no_grad():
            nets = Networks(policy, partial(backend.evaluate, precision=rule.chosen_precision))
            targets = self._checked_targets(rule.targets(nets, batch), batch, policy.with_v)
            if fits_units:
                units.follow(_scaled(policy, "q_net", "v_net"), batch.rewards, targets["q"])

        def set_mode() -> None:
            if not policy.training:
                policy.set_training_mode(True)

        if getattr(policy.set_training_mode, "__func__", None) is not DQVPolicy.set_training_mode:
            set_mode()  # the user's own may do more than switch layers
        importance = getattr(samples, "weights", None)
        weights = self._mean_weights(batch.rewards.shape[0])
        if importance is not None:
            importance = th.as_tensor(importance, dtype=weights.dtype, device=weights.device).reshape(-1, 1)
            weights = weights * importance
        if unit is not None:
            weights = weights / (unit * unit)

        fits = [_Fit("q", policy.q_net, policy.optimizer, q_loss or rule.q_loss)]
        if policy.with_v:
            fits.append(_Fit("v", policy.v_net, policy.v_optimizer, rule.v_loss))
        # Shared layers take Q's step before V looks at them (section VI of the paper).
        for together in [[fit] for fit in fits] if self.shares_weights(policy) else [fits]:
            descents = []
            all_values = backend.forward([fit.network for fit in together], batch.states, rule.chosen_precision, set_mode)
            for fit, values in zip(together, all_values, strict=True):
                if fit.name == "q" and rule.advantage_learning:
                    targets["q"] = targets["q"] + _advantage_term(rule, values.detach(), batch)
                losses = as_column(fit.loss(values, targets[fit.name], batch))
                if losses.shape != weights.shape:
                    shapes = f"{tuple(weights.shape)}, not {tuple(losses.shape)}"
                    raise ValueError(f"{fit.name}_loss must give one number per transition, of shape {shapes}.")
                if losses.requires_grad:
                    descents.append(Descent(fit.optimizer, losses))
                elif any(weight.requires_grad for weight in fit.network.parameters()):  # else the user has frozen it
                    raise ValueError(f"{fit.name}_loss has no gradient: it ignores its values, or learn() runs under no_grad.")
                self._unread[fit.name].append((losses.detach(), values.detach(), batch.actions, importance))
            backend.descend(descents, weights, rule.max_grad_norm)

        q_values = self._unread["q"][-1][1]
        return lambda: units.for_priorities((targets["q"] - q_values).gather(1, batch.actions), unit)

    def shares_weights(self, policy: DQVPolicy) -> bool:
        """True if the optimisers of Q and V have a weight in common."""
        optimizers = (policy.optimizer, policy.v_optimizer) if policy.with_v else ()
        if (key := [(optimizer, len(optimizer.param_groups)) for optimizer in optimizers]) != self._sharing[0]:
            self._sharing = key, bool(key) and bool(set.intersection(*(set(weights_of(each)) for each in optimizers)))
        return self._sharing[1]

    def _mean_weights(self, batch_size: int) -> th.Tensor:
        if self._mean.shape[0] != batch_size:
            self._mean = th.full((batch_size, 1), 1 / batch_size, device=self.device)
        return self._mean

    def training(self, policy: DQVPolicy, batch_size: int) -> AbstractContextManager[None]:
        """Encloses a call of ``learn``."""
        is_pair = policy.with_v and not self.shares_weights(policy)
        return self.backend.training(_trained(policy), batch_size, is_pair)

    def _prepare_units(self, rule: Rule, rewards: th.Tensor) -> bool:
        """Find a first unit if there is none, and say whether this update fits it. Reading it makes a GPU wait."""
        if not self._has_unit or rule._n_updates % (4 * units.UPDATES_PER_FIT) == 0:
            units.start(_scaled(rule.policy, "q_net", "v_net", "q_net_target", "v_net_target"), rewards)
            self._has_unit = bool(rule.policy.q_net.scale.fitted)
        return self._has_unit and rule._n_updates % units.UPDATES_PER_FIT == 0

    @staticmethod
    def _checked_targets(given: Any, batch: Batch, with_v: bool) -> dict[str, th.Tensor]:
        targets = [given] if isinstance(given, th.Tensor) else given
        if len(targets) != 1 + with_v or any(target.shape[:1] != batch.rewards.shape[:1] for target in targets):
            wanted = "two tensors, for Q and for V" if with_v else "one tensor, for Q"
            shapes = [tuple(target.shape) for target in targets]
            raise ValueError(f"targets must give {wanted}, with a row per transition. It gave the shapes {shapes}.")
        return {
            name: as_column(each.detach() if each.requires_grad else each) for name, each in zip("qv", targets, strict=False)
        }

    def read_losses(self) -> dict[str, list[float]]:
        """The mean loss and the mean prediction of ``q`` and ``v`` since the last reading."""
        unread, self._unread = self._unread, {"q": [], "v": []}
        means = {}
        for name, steps in unread.items():
            if steps:
                losses = th.cat([loss if weights is None else loss * weights for loss, _, _, weights in steps])
                values = th.cat([step[1] for step in steps])
                values = values.gather(1, th.cat([step[2] for step in steps])) if name == "q" else values
                means[name] = th.stack([losses.mean(), values.mean()]).tolist()
        return means
