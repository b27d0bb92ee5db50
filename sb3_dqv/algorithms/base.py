"""The one class that runs every algorithm, put together from a part for each of its jobs."""

from typing import Any

import numpy as np

from sb3_dqv.algorithms.acting import Observation
from sb3_dqv.algorithms.offline import LearnsFromLogs
from sb3_dqv.algorithms.online import LearnsOnline
from sb3_dqv.algorithms.saving import Saves


class ValueAlgorithm(LearnsOnline, LearnsFromLogs, Saves):
    """
    The base of all algorithms here.

    An algorithm is its :meth:`targets`, the networks that ``target_of`` gives a target copy, and if it wants them its own
    :meth:`q_loss` and :meth:`v_loss`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.algorithm = vars(cls).get("algorithm", cls.__name__)
        cls.label = vars(cls).get("label", cls.algorithm)


class DualValueAlgorithm(ValueAlgorithm):
    """An algorithm that learns V beside Q."""

    has_v = True

    def state_values(self, observation: Observation) -> np.ndarray:
        """V for a batch of n observations, of shape (n,). A single observation counts as a batch of one."""
        return self.learner.values(self.policy, self.policy.v_net, self.policy.obs_to_tensor(observation)[0])[:, 0]
