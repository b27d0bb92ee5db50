"""
Where a run stands in its schedules, across calls of ``learn`` and across files.

One rule governs training further: a setting that the user gives starts its schedule anew, and all else goes on.
"""

import dataclasses
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from stable_baselines3.common.type_aliases import Schedule

EXPLORATION, Q_RATE, V_RATE, BETA = "exploration", "learning_rate", "v_learning_rate", "priority_beta"
# The schedule that each setting starts anew.
SCHEDULE_OF = {
    **dict.fromkeys(("exploration_initial_eps", "exploration_fraction", "exploration_steps"), EXPLORATION),
    **{name: name for name in (Q_RATE, V_RATE, BETA)},
    "lr_final_fraction": Q_RATE,
}


@dataclasses.dataclass
class Fading:
    """A schedule that also falls linearly to a share of itself."""

    schedule: Schedule
    final_fraction: float

    def __call__(self, progress_remaining: float) -> float:
        return self.schedule(progress_remaining) * (self.final_fraction + (1 - self.final_fraction) * progress_remaining)


class Ramp(NamedTuple):
    """The progress that remains in a schedule: it falls from ``value`` at the step ``start`` to 0 at ``end``."""

    start: int
    value: float
    end: int

    def at(self, step: int) -> float:
        start, value, end = self
        return value * (end - step) / (end - start or 1) if step < end else 0.0


class Plan(NamedTuple):
    """
    What a call of ``learn`` asks for.

    :param step: Where it starts
    :param end: Where it ends
    :param shapes: For each schedule, numbers that change if its settings do
    """

    step: int
    end: int
    schedule_steps: int | None
    exploration_steps: int | None
    shapes: Mapping[str, list[Any]]

    def ramp(self, name: str, end: int) -> Ramp:
        """A schedule that starts now."""
        steps = self.exploration_steps if name == EXPLORATION else None
        return Ramp(self.step, 1.0, end if steps is None else self.step + steps)


@dataclasses.dataclass
class Clock:
    """
    :param run_id: Tells runs apart
    :param ramps: The progress of each schedule
    :param shapes: What each was started with; see :class:`Plan`
    :param schedule_steps: As it was in the last call
    :param given: The schedules whose settings were passed to ``load`` since then
    :param refill_until: There is no update up to this step
    """

    run_id: str = ""
    ramps: dict[str, Ramp] = dataclasses.field(default_factory=lambda: dict.fromkeys(SCHEDULE_OF.values(), Ramp(0, 1.0, 1)))
    shapes: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    schedule_steps: int | None = None
    given: list[str] = dataclasses.field(default_factory=list)
    refill_until: int = 0

    def __post_init__(self) -> None:
        self.ramps = {name: Ramp(*ramp) for name, ramp in self.ramps.items()}  # a file has them as lists

    @classmethod
    def starting(cls, plan: Plan) -> "Clock":
        ramps = {name: plan.ramp(name, plan.schedule_steps or plan.end) for name in plan.shapes}
        return cls(uuid.uuid4().hex, ramps, dict(plan.shapes), plan.schedule_steps)

    def going_on(self, plan: Plan) -> "Clock":
        """The clock for another call of the same run."""
        old_end = self.ramps[Q_RATE].end
        end = plan.schedule_steps if plan.schedule_steps and plan.schedule_steps > plan.step else max(plan.end, old_end)
        ramps = dict(self.ramps)
        for name, ramp in self.ramps.items():
            changed = self.shapes.get(name, None if name in self.given else plan.shapes[name]) != plan.shapes[name]
            # Repeating a setting to finish the budget, as the same command does, is no new setting.
            if changed or (name in self.given and end > old_end):
                ramps[name] = plan.ramp(name, end)
            elif end != old_end and (name != EXPLORATION or self._moves_exploration(plan)):
                ramps[name] = Ramp(plan.step, ramp.at(plan.step), end)
        return Clock(self.run_id, ramps, dict(plan.shapes), plan.schedule_steps, [], self.refill_until)

    def _moves_exploration(self, plan: Plan) -> bool:
        """Training further must not slow ε's fall, unless the user says that the run has another length."""
        return plan.exploration_steps is None and plan.schedule_steps not in (None, self.schedule_steps)

    def check_rate(self, name: str, schedule: Schedule, plan: Plan) -> None:
        """Refuse steps at a rate that has reached zero."""
        ramp = self.ramps[name]
        if plan.end > plan.step and (ramp.at(plan.step) == 0 or plan.end > ramp.end) and schedule(0.0) <= 0 < schedule(1.0):
            raise ValueError(
                f"The learning rate schedule ({name}) has reached zero by step {ramp.end if ramp.value else plan.step}, "
                "so more steps would learn nothing. "
                f"Give a new one: load(..., {name}=1e-4), or -params {name}:1e-4 in the zoo. To train in several calls, "
                "set schedule_steps to their total."
            )
