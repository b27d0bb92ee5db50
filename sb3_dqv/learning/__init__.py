"""One gradient update. Nothing here knows an algorithm: its targets and losses are passed in."""

from sb3_dqv.learning.batch import Batch
from sb3_dqv.learning.learner import Learner, Networks

__all__ = ["Batch", "Learner", "Networks"]
