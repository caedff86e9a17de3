"""The fault campaign. Exit codes: 0 nothing was found, 1 something was, 2 it cannot run here."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
from functools import partial
from math import inf
from pathlib import Path

from campaign.run import run_campaign
from support.network import why_no_namespaces


def main():
    parser = argparse.ArgumentParser("scripts/campaign", description=__doc__)
    option = parser.add_argument
    option("--faults", type=int, default=200, metavar="N", help="default: 200")
    option("--minutes", type=float, default=inf, metavar="N", help="begin no fault after this long")
    option("--seed", type=int, default=1, metavar="N", help="chooses the faults; default: 1")
    option("--pace", type=float, default=1, metavar="SECONDS", help="between faults; default: 1")
    option(
        "--outage",
        type=float,
        default=120,
        metavar="SECONDS",
        help="at the end the whole control plane is down for this long; default: 120",
    )
    option("--overspend", action="store_true", help="add a job that breaks its promised budget")
    option("--long-histories", action="store_true", help="do not set TW_HISTORY_LIMIT=60")
    option("--keep", action="store_true", help="keep the logs even if nothing is found")
    option("--json", action="store_true")
    given = parser.parse_args()
    if min(given.faults, given.minutes) <= 0 or min(given.pace, given.outage) < 0:
        parser.error("--faults and --minutes must be above 0, and no time may be negative")
    if reason := why_no_namespaces():
        parser.error(reason)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    say = partial(print, file=sys.stderr, flush=True)
    folder = Path(tempfile.mkdtemp(prefix="campaign-"))
    say(f"the logs and the diary are in {folder}")
    report = run_campaign(
        folder,
        count=given.faults,
        seed=given.seed,
        minutes=given.minutes,
        pace=given.pace,
        outage=given.outage,
        overspend=given.overspend,
        long_histories=given.long_histories,
        say=say,
    )
    if given.json:
        print(json.dumps(report, indent=2))
    else:
        for name, value in report["figures"].items():
            print(f"{name}: {value}")
        for kind, findings in {"doubtful": report["doubtful"], **report["findings"]}.items():
            print(f"{kind}: {len(findings)}", *findings, sep="\n  ")
    failed = any(report["findings"].values())
    if not failed and not given.keep:
        shutil.rmtree(folder)
    return int(failed)


sys.exit(main())
