"""Running a study as Slurm job arrays."""

import dataclasses
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import submitit

from sb3_dqv.algorithms import ALGORITHMS
from sb3_dqv.files import write_text
from sb3_dqv.study.folder import ERROR, SETTINGS, Run, write_json
from sb3_dqv.study.running import worker

ARRAY_SIZE = 1000  # Slurm's default limit
WARNING_SECONDS = 120  # before the time limit, at which Slurm sends SIGUSR2
POLL_SECONDS = 5


@dataclass(frozen=True)
class Resources:
    """What each job asks for."""

    partition: str | None
    gpus: int
    cpus: int
    memory_gb: int | None
    minutes: int
    at_a_time: int | None


def _job(run: Run, root: Path, gym_packages: list[str], threads: int, device: str) -> None:
    """
    On pre-emption Slurm sends SIGTERM and requeues the job itself. SIGUSR2 announces the time limit, and then we ask.
    """
    if worker.execute(run, root, gym_packages, threads, device, (*worker.STOP_SIGNALS, signal.SIGUSR2)) != signal.SIGUSR2:
        return
    if run.algo in ALGORITHMS:
        subprocess.run(["scontrol", "requeue", submitit.JobEnvironment().job_id], check=True)
    else:  # it would start over, and never finish
        write_text(run.folder(root) / ERROR, f"{run.arm} cannot resume, and did not finish within the time limit.\n")


def _in_queue(arrays: set[str]) -> bool:
    """Asks squeue, since sacct needs accounting. A controller that does not answer may still have our jobs."""
    query = subprocess.run(
        ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%F"], capture_output=True, text=True
    )
    return query.returncode != 0 or not arrays.isdisjoint(query.stdout.split())


def run_on_slurm(runs: list[Run], root: Path, gym_packages: list[str], resources: Resources, device: str) -> Iterator[None]:
    """Submit the runs, and yield every few seconds until none is left in the queue."""
    if shutil.which("sbatch") is None:
        raise FileNotFoundError("--slurm needs Slurm, and there is no sbatch on the PATH.")
    executor = submitit.SlurmExecutor(root / "slurm")
    options = {
        "partition": resources.partition,
        "gres": f"gpu:{resources.gpus}" if resources.gpus else None,
        "mem": f"{resources.memory_gb}G" if resources.memory_gb else None,
        "array_parallelism": resources.at_a_time,
    }
    executor.update_parameters(
        job_name="sb3-dqv",
        time=resources.minutes,
        cpus_per_task=resources.cpus,
        signal_delay_s=min(WARNING_SECONDS, 15 * resources.minutes),
        additional_parameters={"requeue": True},
        **{name: value for name, value in options.items() if value is not None},
    )
    jobs: list[submitit.Job] = []
    for start in range(0, len(runs), ARRAY_SIZE):
        try:
            with executor.batch():
                for run in runs[start : start + ARRAY_SIZE]:
                    jobs.append(executor.submit(_job, run, root.resolve(), gym_packages, resources.cpus, device))
        except submitit.core.utils.FailedJobError as error:
            raise ValueError(f"Slurm refused the jobs: {error}") from error
    arrays = {job.job_id.partition("_")[0] for job in jobs}
    print(
        f"Submitted Slurm job {', '.join(sorted(arrays))}. It goes on if you stop this command; scancel stops it.", flush=True
    )
    while _in_queue(arrays):
        yield
        time.sleep(POLL_SECONDS)
    for run, job in zip(runs, jobs, strict=True):
        if run.status(root) in ("waiting", "unfinished"):
            write_json(run.folder(root) / SETTINGS, dataclasses.asdict(run))
            write_text(run.folder(root) / ERROR, f"Slurm job {job.job_id} ended before the run did. Its logs are in slurm/.\n")
