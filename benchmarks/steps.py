"""Times whole optimizer steps beside optax's and torch's, on whatever device JAX finds.

By default it prints the headline table, in about three minutes. A cell is the peer's time over
ours, so above 1 we are faster: the median over rounds in which the two take turns, ± half the
distance between its quartiles. Our own time follows it. On an accelerator, so does the share of
copy bandwidth: the time to copy the bytes that the step must move, over the step's time.
"""

import argparse
import collections
import functools
import importlib.util
import re
import sys
from pathlib import Path

import cases
import contenders
import jax
import numpy as np
import timing
import trees


@functools.lru_cache(maxsize=1)
def params_and_gradients(tree, dtype):
    return [trees.random_tree(trees.TREES[tree](), dtype, seed) for seed in (0, 1)]


def measure(case, seconds):
    """The speedup, and the text of its cell."""
    params, grads = params_and_gradients(case.tree, case.dtype)
    sides = [case.ours, *case.peers]
    if with_copy := jax.default_backend() != "cpu" and case.ours.func is contenders.jitted:
        sides.append(functools.partial(contenders.copying, *case.ours.args))
    runs = [side(params, grads) for side in sides]
    ours, *others = timing.race(runs, seconds, warm_up=not case.compiles)
    remarks = [f"{np.median(others.pop() / ours):.0%} of copy bandwidth"] if with_copy else []
    remarks += [case.remark(params)] if case.remark else []
    ratio, spread = timing.speedup(ours, min(others, key=np.median))
    taken = np.median(ours)
    own_time = f"{taken * 1e3:.3g} ms" if taken < 0.5 else f"{taken:.1f} s"
    return ratio, ", ".join([f"{ratio:.2f} ±{spread:.2f}", own_time, *remarks])


def print_table(table, chosen_trees, rows, seconds):
    """Return the speedups by column and row."""
    cells, ratios = collections.defaultdict(dict), collections.defaultdict(dict)
    for case in table():
        if case.tree in chosen_trees and re.search(rows, case.row):
            column = case.column or case.tree
            ratios[column][case.row], cell = measure(case, seconds)
            cells[case.row][column] = cell
            print(f"{table.__name__}: {case.row}, {column}: {cell}", file=sys.stderr)
            jax.clear_caches()
    print(f"\n{table.__doc__}\n\n| | {' | '.join(ratios)} |\n|---|{len(ratios) * '---|'}")
    for row, by_column in cells.items():
        print(f"| {row} | {' | '.join(by_column.get(x, '') for x in ratios)} |", flush=True)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=cases.TABLES, default=["headline"])
    parser.add_argument("--full", action="store_true", help="all tables, in about an hour")
    parser.add_argument("--trees", nargs="+", choices=trees.TREES, default=list(trees.TREES))
    parser.add_argument("--rows", default="", help="a regular expression that rows must match")
    parser.add_argument("--seconds", type=float, default=2, help="time spent on each cell")
    parser.add_argument("--plot", type=Path, help="an image file for the first table")
    args = parser.parse_args()
    device = jax.devices()[0]
    print(f"jax {jax.__version__} on {device.device_kind}")
    for index, name in enumerate(cases.TABLES if args.full else args.tables):
        if name == "torch" and not (device.platform == "cpu" and importlib.util.find_spec("torch")):
            print("\nLeft out: the comparison with torch, which needs torch and runs on the CPU.")
            continue
        ratios = print_table(cases.TABLES[name], args.trees, args.rows, args.seconds)
        if args.plot and index == 0:
            importlib.import_module("chart").draw(ratios).savefig(args.plot)


if __name__ == "__main__":
    main()
