"""The ``sb3-dqv`` command. Each subcommand imports what it needs, since the zoo and matplotlib take seconds."""

import argparse
import dataclasses
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path

from sb3_dqv import __version__, settings
from sb3_dqv.algorithms import ValueAlgorithm
from sb3_dqv.envs.atari import is_atari_name
from sb3_dqv.evaluation import noop, reference

EXAMPLES = {
    "evaluate": ["logs/dqvmax/PongNoFrameskip-v4_1", "model.zip --env Pong --json"],
    "study": ["study.yml --check", "study.yml -f runs/mine"],
    "report": ["runs/mine"],
    "best": ["journal.log > best.yml"],
    "export": ["logs/dqvmax/CartPole-v1_1 agent.onnx"],
}


def _evaluate(args: argparse.Namespace) -> int:
    from sb3_dqv.zoo.runs import SavedAgent

    agent = SavedAgent.find(args.path)
    agent.algo, env_id = args.algo or agent.algo, args.env or agent.env_id
    if env_id is None:
        raise ValueError(f"{args.path} is not in a zoo run's folder, so its game is unknown. Name it with --env.")
    if args.env is None and not is_atari_name(env_id):
        raise ValueError(f"The no-op regime is for Atari games, and this agent was trained on {env_id}.")
    regime = (args.episodes, args.epsilon, args.max_frames, args.seed)
    result = noop.evaluate_noop(agent.load(args.device), env_id, *regime, verbose=not args.json, env_kwargs=agent.env_kwargs)
    if args.json:
        summary = {"mean": result.mean, "std": result.std, "human_normalized": result.human_normalized}
        print(json.dumps({**dataclasses.asdict(result), **summary, "table_i": reference.table_row(env_id)}))
    return 0


def _study(args: argparse.Namespace) -> int:
    from sb3_dqv.study.running.runner import describe, run_study
    from sb3_dqv.study.running.slurm import Resources
    from sb3_dqv.study.running.worker import rehearse
    from sb3_dqv.study.scores import one_point_each
    from sb3_dqv.study.spec import read_study

    if not args.slurm and (args.partition or args.gpus or args.cpus or args.memory or args.time_limit):
        raise ValueError("--partition, --gpus, --cpus, --memory and --time-limit need --slurm.")
    folder = args.folder or Path("runs", args.file.stem)
    study = read_study(args.file, folder)
    if args.check:
        rehearse(study.runs)
        runs = one_point_each(study.runs)
        print(f"{study.title}: {len(runs)} runs, {sum(run.n_timesteps for run in runs):,} steps in all\n{describe(study)}")
        return 0
    resources = Resources(args.partition, args.gpus, args.cpus or 2, args.memory, args.time_limit or 240, args.jobs)
    return 0 if run_study(study, folder, args.jobs, args.device, resources if args.slurm else None) else 1


def _report(args: argparse.Namespace) -> int:
    from sb3_dqv.study.reporting.report import write_report

    print(write_report(args.folder))
    return 0


def _best(args: argparse.Namespace) -> int:
    from sb3_dqv.zoo.trials import best_entry

    print(best_entry(args.storage, args.study_name), end="")
    return 0


def _export(args: argparse.Namespace) -> int:
    from sb3_dqv.zoo.runs import SavedAgent

    if args.output.suffix.lower() != ".onnx":
        raise ValueError(f"The file to write must end in .onnx, and {args.output} does not.")
    model = SavedAgent.find(args.path).load("cpu")
    if not isinstance(model, ValueAlgorithm):
        raise ValueError(f"{args.path} holds a {type(model).__name__}. Only the algorithms of sb3-dqv can be exported.")
    model.export(args.output)
    print(args.output, *(f"Not in the file: {step}" for step in (model.interface or {}).get("outside", ())), sep="\n")
    return 0


def _count(low: int = 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            return settings.count("it", text, low)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse


def _examples(*commands: str) -> str:
    return "examples:" + "".join(f"\n  sb3-dqv {name} {line}" for name in commands for line in EXAMPLES[name])


def _parser() -> argparse.ArgumentParser:
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="sb3-dqv",
        description="Compare, score and export agents. To train one, use the RL Zoo.",
        epilog=_examples("study", "report") + "\n  python -m rl_zoo3.train --algo dqvmax --env CartPole-v1",
        formatter_class=as_written,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[[argparse.Namespace], int], purpose: str) -> argparse.ArgumentParser:
        sentence = f"{purpose[0].upper()}{purpose[1:]}."
        command = commands.add_parser(
            name, help=purpose, description=sentence, epilog=_examples(name), formatter_class=as_written
        )
        command.set_defaults(run=run)
        return command

    evaluate = add("evaluate", _evaluate, "score any SB3 Atari agent by the paper's no-op regime")
    evaluate.add_argument("path", type=Path, help="a zoo run's folder, or a model's .zip")
    evaluate.add_argument("--json", action="store_true", help="print every game's score as JSON")
    evaluate.add_argument("--env", help="the game, for a model outside a run's folder")
    evaluate.add_argument("--algo", type=str.lower, help="the zoo's name of the algorithm, if it cannot be told")
    evaluate.add_argument("--episodes", type=_count(), default=30, help="games to play (default: 30)")
    evaluate.add_argument("--epsilon", type=float, default=noop.EPSILON, help="share of random actions (default: %(default)s)")
    evaluate.add_argument("--max-frames", type=_count(), default=noop.MAX_FRAMES, help="in a game (default: %(default)s)")
    evaluate.add_argument("--seed", type=_count(0), default=0, help="of the games (default: 0)")

    study = add("study", _study, "run, or go on with, the runs of a study file")
    study.add_argument("file", type=Path, help="the study's YAML file")
    study.add_argument("-f", "--folder", type=Path, help="where the runs go (default: runs/ and the file's name)")
    study.add_argument("--check", action="store_true", help="check the file, build each arm's model and count the runs")
    study.add_argument("--jobs", type=_count(), help="runs at a time (default: one per core; on Slurm, 256)")
    cluster = study.add_argument_group("Slurm")
    cluster.add_argument("--slurm", action="store_true", help="submit a job array, and wait for it")
    cluster.add_argument("--partition", help="default: the cluster's")
    cluster.add_argument("--gpus", type=_count(0), default=0, help="per job")
    cluster.add_argument("--cpus", type=_count(), help="per job (default: 2)")
    cluster.add_argument("--memory", type=_count(), metavar="GB", help="per job (default: the cluster's)")
    cluster.add_argument("--time-limit", type=_count(), metavar="MINUTES", help="then a job requeues itself (default: 240)")
    for command in (evaluate, study):
        command.add_argument("--device", default="auto", help="PyTorch device")

    report = add("report", _report, "write a study's report.html, with its PNG, PDF and CSV files")
    report.add_argument("folder", type=Path, help="the study's folder")

    best = add("best", _best, "print the best trial of -optimize as a zoo entry")
    best.add_argument("storage", help="what --storage was: a journal that ends in .log, or a database")
    best.add_argument("--study-name", help="needed if the storage holds several")

    export = add("export", _export, "write an agent as an ONNX file")
    export.add_argument("path", type=Path, help="a zoo run's folder, or a model's .zip")
    export.add_argument("output", type=Path, help="such as agent.onnx")
    for command in (evaluate, export):
        command.add_argument("--gym-packages", nargs="+", default=[], help="modules that register an algorithm of your own")
    return parser


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        for package in getattr(args, "gym_packages", ()):
            importlib.import_module(package)
        return args.run(args)
    except (ValueError, OSError, ImportError) as error:
        print(f"sb3-dqv: {error}", file=sys.stderr)
        return 2
