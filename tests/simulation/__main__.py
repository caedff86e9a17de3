"""Runs seeds of the simulation on every core, and says what they went through."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from simulation.run import run_seed


def outcome(seed):
    try:
        return run_seed(seed).seen
    except Exception as error:
        return f"seed {seed}: {type(error).__name__}: {error}"


def main():
    parser = argparse.ArgumentParser("scripts/simulate", description=__doc__)
    parser.add_argument("first", type=int, help="alone, it shows each change up to a failure")
    parser.add_argument("last", type=int, nargs="?")
    given = parser.parse_args()
    seeds = range(given.first, (given.first if given.last is None else given.last) + 1)
    if not seeds:
        parser.error("the last seed comes before the first")
    seen, failures = Counter(), 0
    with ProcessPoolExecutor() as cores:
        alone = given.last is None
        for each in [run_seed(given.first).seen] if alone else cores.map(outcome, seeds):
            if isinstance(each, str):
                failures += 1
                print(each, flush=True)
            else:
                seen += each
    for what, count in sorted(seen.items()):
        print(f"{count:9,} {what}")
    print(f"{len(seeds) - failures:,} of {len(seeds):,} seeds held")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
