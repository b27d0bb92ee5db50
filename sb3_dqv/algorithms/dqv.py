"""
The targets of DQV, DQV-Max, Double DQN and DQN.

Equation numbers are those of Sabatelli, Louppe, Geurts and Wiering, "The Deep Quality-Value Family of Deep Reinforcement
Learning Algorithms". ``batch.backup(x)`` is r + d·x, where d is the discount of the transition.
"""

import torch as th

from sb3_dqv.algorithms.base import DualValueAlgorithm, ValueAlgorithm
from sb3_dqv.learning import Batch, Networks


class DQV(DualValueAlgorithm):
    """Deep Quality-Value learning: Q and V both regress on V's target copy."""

    target_of = ("v_net",)

    def targets(self, nets: Networks, batch: Batch) -> tuple[th.Tensor, ...]:
        target = batch.backup(nets.v_net_target(batch.next_states))  # eq. 14
        return target, target  # for Q (eq. 13) and for V (eq. 12)


class DQVMax(DualValueAlgorithm):
    """DQV-Max: V regresses on the maximum of Q's target copy, and Q on V."""

    label = "DQV-Max"
    target_of = ("q_net",)

    def targets(self, nets: Networks, batch: Batch) -> tuple[th.Tensor, ...]:
        next_q = batch.legal(nets.q_net_target(batch.next_states))
        v_target = batch.backup(next_q.amax(dim=1, keepdim=True))  # eq. 15
        q_target = batch.backup(nets.v_net(batch.next_states))  # eq. 16
        return q_target, v_target


class DDQN(ValueAlgorithm):
    """Double DQN: Q picks the next action, and its target copy values it."""

    target_of = ("q_net",)
    default_initial_eps = 1.0

    def targets(self, nets: Networks, batch: Batch) -> tuple[th.Tensor, ...]:
        best = batch.legal(nets.q_net(batch.next_states)).argmax(dim=1, keepdim=True)
        return (batch.backup(nets.q_net_target(batch.next_states).gather(1, best)),)  # eq. 11


class DeepQ(ValueAlgorithm):
    """DQN's target on the same core, for comparisons that differ in nothing else."""

    target_of = ("q_net",)
    default_initial_eps = 1.0

    def targets(self, nets: Networks, batch: Batch) -> tuple[th.Tensor, ...]:
        next_q = batch.legal(nets.q_net_target(batch.next_states))
        return (batch.backup(next_q.amax(dim=1, keepdim=True)),)  # eq. 9
