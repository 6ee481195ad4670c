"""Side-by-side timing that a busy machine cannot tilt."""

import random
import time

import numpy as np

_SHORTEST_SAMPLE = 0.01


def _seconds(run, times):
    start = time.perf_counter()
    run(times)
    return (time.perf_counter() - start) / times


def race(runs, seconds, *, warm_up=True):
    """Time the runs in turns, in a new order each round. Return each one's seconds per call."""
    batches = [_batch(run) if warm_up else 1 for run in runs]
    samples = [[] for _ in runs]
    order, deadline = random.Random(0), time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples[0]) < (7 if warm_up else 3):
        for index in order.sample(range(len(runs)), len(runs)):
            samples[index].append(_seconds(runs[index], batches[index]))
    return np.array(samples)


def _batch(run):
    """How many calls make a sample that is long enough to time."""
    run(2)
    return max(1, round(_SHORTEST_SAMPLE / _seconds(run, 2)))


def speedup(ours, theirs):
    """The median of the rounds' ratios, with half the distance between their quartiles."""
    low, median, high = np.percentile(theirs / ours, [25, 50, 75])
    return median, (high - low) / 2
