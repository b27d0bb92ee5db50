"""
Steady steps per second of whole training runs, beside SB3's DQN. Run it on an idle machine:

    python benchmarks/speed.py pong cartpole acrobot --csv speed.csv

Every agent gets the same hyperparameters, network and number of updates, a callback that does nothing, a process of its
own, and its turn in each repeat.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import time
import timeit
from typing import Any, NamedTuple


class Workload(NamedTuple):
    env_id: str
    steps: int  # timed, after a warm-up
    hyperparams: dict[str, Any]
    network: dict[str, Any]  # our policy's arguments, from which DQN gets the same network
    n_envs: int = 1


PONG, BOARD = "PongNoFrameskip-v4", "MinAtar/Seaquest-v1"
SMALL = {"net_arch": [64, 64]}
WORKLOADS = {
    "pong": Workload(PONG, 480, {}, {}),
    "pong-tiny": Workload(PONG, 800, {}, {"architecture": "tiny"}),
    "pong-8-envs": Workload(PONG, 400, {"train_freq": 1, "gradient_steps": 2}, {}, n_envs=8),
    "pong-own-extractor": Workload(PONG, 320, {}, {"features_extractor_class": "own-layers", "net_arch": []}),
    "pong-own-code": Workload(PONG, 320, {}, {"features_extractor_class": "own-code", "net_arch": []}),
    "enduro": Workload("EnduroNoFrameskip-v4", 400, {}, {}),  # a screen that scrolls
    "minatar": Workload(BOARD, 2000, {}, {}),
    "minatar-entry": Workload(BOARD, 4800, {"batch_size": 64, "train_freq": 1}, {"architecture": "pooled-board"}, n_envs=16),
    "cartpole": Workload("CartPole-v1", 4000, {}, SMALL),
    "cartpole-own-activation": Workload("CartPole-v1", 4000, {}, {**SMALL, "activation_fn": "own-activation"}),
    "acrobot": Workload("Acrobot-v1", 800, {"batch_size": 128, "train_freq": 1}, {"net_arch": [256, 256]}),
}
COMMON = {
    "learning_rate": 1e-4,
    "buffer_size": 20_000,
    "learning_starts": 200,
    "batch_size": 32,
    "train_freq": 4,
    "target_update_interval": 1000,
    "exploration_initial_eps": 0.05,  # as late in a run, when nearly every step needs the network
    "exploration_final_eps": 0.05,
}
WARM_UP = 240  # steps, of which those past learning_starts let libraries compile and allocate
# What follows a + is ours alone: DQN has none of it.
PRECISIONS = ("float32", "bfloat16")
EXTRAS = ("priorities", "defaults", "own-loss", *PRECISIONS, "reference")
AGENTS = ("dqn", "dqv", "dqvmax", "ddqn", *(f"dqv+{extra}" for extra in EXTRAS), "qrdqn", "sbx")


def make_agent(agent: str, workload: Workload, device: str) -> Any:
    import sb3_contrib
    import stable_baselines3 as sb3
    import torch as th
    from stable_baselines3.common import env_util, torch_layers, vec_env

    import sb3_dqv
    from sb3_dqv.algorithms import ALGORITHMS, ValueAlgorithm
    from sb3_dqv.learning.reference import Backend
    from sb3_dqv.networks.blueprint import Blueprint

    class OwnExtractor(torch_layers.NatureCNN):
        """Stock layers in a row, as in SB3's guide to custom extractors."""

        def forward(self, observations: th.Tensor) -> th.Tensor:
            return self.linear(self.cnn(observations))

    class OwnCode(torch_layers.NatureCNN):
        """It computes something itself, so only the reference can run it."""

        def forward(self, observations: th.Tensor) -> th.Tensor:
            return self.linear(self.cnn(observations)).clamp_min(0)

    class OwnActivation(th.nn.Module):
        def forward(self, x: th.Tensor) -> th.Tensor:
            return x.clamp_min(0)

    class OwnLoss(sb3_dqv.DQV):
        def v_loss(self, values: th.Tensor, targets: th.Tensor, batch: Any) -> th.Tensor:
            return th.where(targets > values, 0.7, 0.3) * (targets - values) ** 2

    name, _, extra = agent.partition("+")
    own = {"own-layers": OwnExtractor, "own-code": OwnCode, "own-activation": OwnActivation}
    network = {key: own.get(str(value), value) for key, value in workload.network.items()}
    kwargs = {**COMMON, **workload.hyperparams, "seed": 0}
    if "NoFrameskip" not in workload.env_id:
        env = env_util.make_vec_env(workload.env_id, workload.n_envs, seed=0)
    elif name in ALGORITHMS:
        env = sb3_dqv.make_atari_env(workload.env_id, workload.n_envs, seed=0)
    else:  # what SB3's documentation tells its users to write
        env = vec_env.VecTransposeImage(
            vec_env.VecFrameStack(env_util.make_atari_env(workload.env_id, workload.n_envs, seed=0), 4)
        )
    policy = "MlpPolicy" if len(env.observation_space.shape) == 1 else "CnnPolicy"
    if name in ALGORITHMS:
        # DQN's weights, inputs and rewards. "defaults" adds ours for vectors.
        kwargs["scale_rewards"] = extra == "defaults"
        network.update(he_init=False, center_images=False, layer_norm=extra == "defaults")
        kwargs.update(prioritized_replay=extra == "priorities", precision=extra if extra in PRECISIONS else "auto")
        cls = OwnLoss if extra == "own-loss" else ALGORITHMS[name]
        model = cls(policy, env, policy_kwargs=network, device=device, **kwargs)
        if extra == "reference":
            model.learner.backend = Backend()
        return model
    if name == "sbx":
        import sbx

        return sbx.DQN(policy, env, policy_kwargs=network, **kwargs)
    network = {"features_extractor_class": ValueAlgorithm.policy_aliases[policy].default_extractor, **network}
    network = Blueprint(env.observation_space, env.action_space, **network).for_sb3()
    return {"dqn": sb3.DQN, "qrdqn": sb3_contrib.QRDQN}[name](policy, env, policy_kwargs=network, device=device, **kwargs)


def time_one_run(agent: str, workload: Workload, device: str, scale: float) -> dict[str, float]:
    import torch as th

    model = make_agent(agent, workload, device).learn(WARM_UP)
    steps, updates_before = int(workload.steps * scale) // 8 * 8, model._n_updates
    start = time.perf_counter()
    model.learn(steps, lambda _locals, _globals: True, reset_num_timesteps=False)
    if th.cuda.is_initialized():
        th.cuda.synchronize()
    return {"steps_per_second": steps / (time.perf_counter() - start), "updates": model._n_updates - updates_before}


def peak_gflops() -> dict[str, int]:
    """The best rates of a large matrix product on all cores, by PyTorch or by NumPy, which no update can beat."""
    import torch as th

    from sb3_dqv.learning import cpu

    def rate(matrix: Any) -> int:
        return round(2 * 1024**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=30)) / 1e9)

    matrix = th.randn(1024, 1024)
    rounded = {"bfloat16": rate(matrix.bfloat16())} if cpu.choose().can_use_bfloat16(matrix.device) else {}
    return {"float32": max(rate(matrix), rate(matrix.numpy())), **rounded}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=AGENTS[:4], help="the first is the baseline")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the timed steps; use 20 on a GPU")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--csv", help="append every run to this file")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(time_one_run(args.agents[0], WORKLOADS[args.workloads[0]], args.device, args.scale)))
        return
    for workload in args.workloads:
        runs: dict[str, list[dict[str, float]]] = {agent: [] for agent in args.agents}
        for _ in range(args.repeats):
            for agent in args.agents:
                options = ["--agents", agent, "--device", args.device, "--scale", str(args.scale), "--worker"]
                output = subprocess.check_output([sys.executable, __file__, workload, *options], text=True)
                runs[agent].append(json.loads(output.splitlines()[-1]))
        assert len({run["updates"] for results in runs.values() for run in results}) == 1, "unequal numbers of updates"
        speeds = {agent: [round(run["steps_per_second"], 1) for run in results] for agent, results in runs.items()}
        for agent, values in speeds.items():
            ratio = statistics.median(values) / statistics.median(speeds[args.agents[0]])
            print(f"{workload:24} {agent:15} {statistics.median(values):8.0f} steps/s {ratio:5.2f}×  {values}", flush=True)
            if args.csv:
                with open(args.csv, "a", newline="") as file:
                    header = [] if file.tell() else [("workload", "agent", "device", "steps_per_second")]
                    csv.writer(file).writerows([*header, *((workload, agent, args.device, value) for value in values)])
    if args.device == "cpu":
        print(f"Matrix-product peak in GFLOP/s: {peak_gflops()}")


if __name__ == "__main__":
    main()
