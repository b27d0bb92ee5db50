"""Running what is left of a study, with a progress display."""

import contextlib
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from sb3_dqv import terminal
from sb3_dqv.study import scores
from sb3_dqv.study.folder import EPISODES, ERROR, OUTPUT, Run, Study
from sb3_dqv.study.running.local import run_locally
from sb3_dqv.study.running.slurm import Resources, run_on_slurm


def _steps_done(run: Run, root: Path) -> int:
    with contextlib.suppress(OSError, ValueError, IndexError), (run.folder(root) / EPISODES).open("rb") as file:
        file.seek(max(file.seek(0, 2) - 200, 0))
        return min(int(file.read().splitlines()[-1].split(b",")[0]), run.n_timesteps)
    return 0


def describe(study: Study) -> str:
    return "\n".join(f"{', '.join(envs)}: {note}" for note, envs in study.notes_by_text().items())


@terminal.forgiving_output()
def run_study(study: Study, root: Path, jobs: int | None = None, device: str = "auto", slurm: Resources | None = None) -> bool:
    """Skip the finished runs, resume or start the others, and return whether all have finished."""
    study = study.claim(root)
    n_finished = sum(run.status(root) == "finished" for run in study.runs)
    print(f"{study.title}: {len(scores.one_point_each(study.runs))} runs, of which {n_finished} have finished")
    print(describe(study), flush=True)

    def make(runs: list[Run]) -> None:
        if not (pending := [run for run in runs if run.status(root) != "finished"]):
            return
        for run in pending:
            (run.folder(root) / ERROR).unlink(missing_ok=True)
        if slurm is None:
            ticks = run_locally(pending, root, study.gym_packages, jobs, device)
        else:
            ticks = run_on_slurm(pending, root, study.gym_packages, slurm, device)
        with contextlib.closing(ticks):  # type: ignore[type-var]
            _show_progress(ticks, pending, root)

    previous = {number: signal.signal(number, signal.default_int_handler) for number in terminal.stop_signals()}
    try:
        make([run for run in study.runs if run.tunes])
        make([run for run in scores.runs_to_make(study.runs, root) if not run.tunes])
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    runs = scores.runs_to_make(study.runs, root)
    for run, outcome in zip(runs, scores.read_outcomes(runs, root), strict=True):
        if run.status(root) == "failed":
            print(f"Failed: {run}: {run.error(root)} (see {run.folder(root) / OUTPUT})", file=sys.stderr)
        elif outcome.diverged:
            print(f"Diverged, and counts with the lowest score: {run}", file=sys.stderr)
    counts = Counter(run.status(root) for run in runs)
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    return counts["finished"] == len(runs)


def _show_progress(ticks: Iterator[None], runs: list[Run], root: Path) -> None:
    """A bar of steps on a terminal, and in any case a line for each run that ends."""
    total, pending = sum(run.n_timesteps for run in runs), list(runs)
    with tqdm(total=total, unit="step", unit_scale=True, disable=None) as bar:
        for _ in ticks:
            statuses = [(run, run.status(root)) for run in pending]
            pending = [run for run, status in statuses if status not in ("finished", "failed")]
            for run, status in statuses:
                if status in ("finished", "failed"):
                    bar.write(f"[{len(runs) - len(pending)}/{len(runs)}] {status}: {run}")
                    sys.stdout.flush()
            under_way = sum(_steps_done(run, root) for run, status in statuses if status == "unfinished")
            bar.update(total - sum(run.n_timesteps for run in pending) + under_way - bar.n)
