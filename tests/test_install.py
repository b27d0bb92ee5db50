"""The package, installed outside the checkout, with the real zoo."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import ROOT, run

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]


def install(kind, folder):
    """Install a copy of the project into a new environment that borrows this one's libraries. Return its Python."""
    source, prefix = folder / "source", folder / "venv"
    shutil.copytree(ROOT / "sb3_dqv", source / "sb3_dqv", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(prefix, symlinks=True)
    python = prefix / "bin/python"
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # its .pth files do not run
    if kind == "wheel":
        run([*PIP, "wheel", *OFFLINE, source], folder)
        target = list(folder.glob("*.whl"))
    elif kind == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(["git", *identity, *command], source)
        target = [f"git+{source.as_uri()}"]
    else:
        target = ["--editable", source]
    run([python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", *target], folder)
    if kind != "editable":
        shutil.rmtree(source)
    return python


def test_the_zoos_commands_from_a_wheel(tmp_path):
    python = install("wheel", tmp_path)

    def zoo(script, arguments):
        return run([python, "-m", f"rl_zoo3.{script}", *arguments.split()], tmp_path)

    def console(arguments):
        return run([python, Path(sys.executable).with_name("rl_zoo3"), *arguments.split()], tmp_path)

    assert str(tmp_path / "venv") in console("train --algo dqv --env CartPole-v1 -n 2400 --eval-freq 1200")
    assert "Mean reward" in zoo("enjoy", "--algo dqv --env CartPole-v1 -f logs -n 600 --no-render")
    zoo("plots.plot_train", "-a dqv -e CartPole-v1 -f logs -w 2")
    assert "DQV" in zoo("plots.all_plots", "-a dqv -e CartPole-v1 -f logs -o results --no-display")

    atari = "--algo dqvmax --env ALE/Breakout-v5"
    short = "--env-kwargs max_num_frames_per_episode:400 -params policy_kwargs:dict(architecture='tiny')"
    zoo("train", f"{atari} -n 8 -conf sb3_dqv.presets.paper.dqvmax {short}")
    zoo("train", "--algo dqv --env PongNoFrameskip-v4 -n 8 -f cpu -conf sb3_dqv.presets.cpu.dqv --eval-freq -1")
    zoo("record_video", f"{atari} -f logs -n 20 --no-render")
    assert next(tmp_path.glob("logs/dqvmax/*/videos/*.mp4")).stat().st_size > 1000
    for _ in range(2):  # the second time, it finds the scores of the first
        zoo("benchmark", "--no-hub --log-dir logs --benchmark-dir scores -n 600")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in (tmp_path / "benchmark.md").read_text().splitlines()]
    episodes = {row[0]: row[-1] for row in rows if row}
    assert int(episodes["dqv"]) > 0 and episodes["dqvmax"] == "30"
    assert next(tmp_path.glob("venv/**/sb3_dqv/py.typed")).with_name("study").joinpath("reporting/report.html").exists()


@pytest.mark.parametrize("kind", ["git", "editable"])
def test_the_other_ways_to_install(kind, tmp_path):
    python = install(kind, tmp_path)
    assert str(tmp_path) in run([python, "-m", "rl_zoo3.train", "--algo", "ddqn", "-n", "10"], tmp_path)
    assert (tmp_path / "logs/ddqn/CartPole-v1_1/CartPole-v1.zip").exists()
    shutil.rmtree(tmp_path / "source", ignore_errors=True)
    assert run([python, "-c", "pass"], tmp_path) == ""  # a checkout that has gone disturbs no other program
