"""An algorithm of your own: DQV-Max whose V leans toward the best actions in the buffer, as in IQL (Kostrikov et al., 2022).

python examples/custom_algorithm.py                                                  # trains it in Python
cd examples && python -m rl_zoo3.train --algo insample --gym-packages custom_algorithm  # and in the zoo
"""

import torch as th
from optuna.distributions import FloatDistribution
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_dqv
from sb3_dqv import DQVMax


class InSampleDQV(DQVMax):
    """:param expectile: The weight of errors above V. At 0.5, V is the mean over actions; near 1, their maximum."""

    target_of = ("q_net",)  # the networks that have a target copy

    def __init__(self, *args, expectile=0.7, **kwargs):
        self.expectile = expectile  # saved and loaded with the model
        super().__init__(*args, **kwargs)

    def targets(self, nets, batch):
        q_target = batch.backup(nets.v_net(batch.next_states))  # r + d·V(s')
        v_target = nets.q_net_target(batch.states).gather(1, batch.actions)  # Q⁻(s, a)
        return q_target, v_target

    def v_loss(self, values, targets, batch):
        errors = targets - values
        return th.where(errors > 0, self.expectile, 1 - self.expectile) * errors**2


sb3_dqv.zoo.register("insample", InSampleDQV, search_space={"expectile": FloatDistribution(0.5, 0.95)})


def main(n_steps=30_000):
    model = InSampleDQV("MlpPolicy", "CartPole-v1", expectile=0.8, n_steps=3, seed=0).learn(n_steps)
    mean, deviation = evaluate_policy(model, model.get_env())
    print(f"Score after {n_steps:,} steps: {mean:.0f} ± {deviation:.0f}")


if __name__ == "__main__":
    main()
