"""
The frame buffer's time per batch and bytes per transition as it fills, and its peak memory while saving:

    python benchmarks/replay.py --game MsPacman

It stores 20,000 real transitions of random play again and again. Frames are shared only between neighbours, so a
repeat costs what new play would.
"""

import argparse
import pickle
import resource
import tempfile
import time
import timeit

import numpy as np
import psutil

from sb3_dqv import DQV, FrameReplayBuffer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--game", default="MsPacman")
parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
args = parser.parse_args()

N_PLAYED = 20_000
played = DQV("CnnPolicy", args.game, learning_starts=N_PLAYED, seed=0).learn(N_PLAYED).replay_buffer
buffer = FrameReplayBuffer(max(args.sizes), played.observation_space, played.action_space, "cpu")
start = psutil.Process().memory_info().rss
for size in args.sizes:
    while (filled := buffer.size()) < size:
        batch = played.take(np.arange(filled, filled + 50) % N_PLAYED)
        for obs, action, next_obs, done, reward in zip(*(column.numpy() for column in batch[:5]), strict=True):
            buffer.add(obs[None], next_obs[None], action, reward, done, [{}])
    used = psutil.Process().memory_info().rss - start
    # Processor time, which other programs disturb less than wall time.
    seconds = min(timeit.repeat(lambda: buffer.sample(32), timer=time.thread_time, number=500, repeat=5)) / 500
    print(f"{size:>9,} transitions: {used / size:,.0f} bytes each, {1e6 * seconds:.0f} µs per batch of 32", flush=True)

with tempfile.TemporaryFile() as file:
    pickle.dump(buffer, file, protocol=5)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - start
    print(f"File: {file.tell() / 1e9:.2f} GB. Peak memory while saving: {peak / used:.2f} times the buffer's.")
