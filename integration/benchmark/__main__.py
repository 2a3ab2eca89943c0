"""Compares Kuryr with the floor, kube-proxy and the original in the lab, and writes docs/performance.md."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from .plot import plot
from .results import ON_REQUEST, PEERS, SCENARIOS, Results, on_all_peers, read_run, steps
from .rows import rows
from .runner import RUNS, measure
from .table import table

PAGE = Path("docs/performance.md")
PLOT, KEPT = PAGE.with_suffix(".svg"), PAGE.with_suffix(".json")
BEGIN, END = "<!-- integration/bench writes from here -->", "<!-- to here -->"


def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.split(",")
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return [name for name in known if name in names]

    return parse


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="integration/bench", description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="default 3")
    parser.add_argument("--only", type=some_of(SCENARIOS), metavar="SCENARIO,...", help=", ".join(SCENARIOS))
    parser.add_argument("--peers", type=some_of(PEERS), metavar="PEER,...", help=", ".join(PEERS))
    parser.add_argument("--quick", action="store_true", help="build without optimization, to try a scenario out")
    parser.add_argument("--save", action="store_true", help="write a partial or unfinished run to the docs too")
    parser.add_argument(
        "--report", nargs="?", const="", metavar="FOLDER", help=f"only report on a run; default: the last in {RUNS}"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.report is not None and (options.only or options.peers):
        parser.error("--report shows a whole run, and takes neither --only nor --peers")
    if options.only and options.peers and not any(steps(options.only, peer) for peer in options.peers):
        parser.error("none of these peers runs any of these scenarios")
    return options


def publish(new: Results) -> None:
    """Scenarios that are not in `new` keep their rows."""
    head, begin, rest = PAGE.read_text().partition(BEGIN)
    _, end, tail = rest.partition(END)
    if not (begin and end):
        sys.exit(f"bench: {PAGE} lacks {BEGIN} or {END}")
    results: Results = (json.loads(KEPT.read_text()) if KEPT.exists() else {}) | new
    KEPT.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    PLOT.write_text(plot(rows(results)))
    picture = f"![Bars for the times and the memory in the table]({PLOT.name})"
    PAGE.write_text(f"{head}{BEGIN}\n\n{picture}\n\n{table(results)}\n\n{END}{tail}")
    print(f"Wrote {', '.join(new)} to {PAGE}", file=sys.stderr)


def find_run(name: str) -> Path:
    folder = Path(name) if name else max((file.parent for file in RUNS.glob("*/run.json")), default=RUNS)
    if not (folder / "run.json").exists():
        sys.exit(f"bench: there is no run in {folder}")
    return folder


def main() -> int:
    options = parse_options()
    if options.report is None:
        scenarios = options.only or [name for name in SCENARIOS if name not in ON_REQUEST]
        partial = bool(options.only or options.peers or options.quick)
        folder = measure(scenarios, options.peers or list(PEERS), options.rounds, partial, options.quick)
    else:
        folder = find_run(options.report)
    run, results, gaps = read_run(folder)
    print(table(results))
    print(f"Raw results: {folder}", *gaps, sep="\n", file=sys.stderr)
    if options.save or not (run["partial"] or gaps):
        complete = on_all_peers(results)
        if lacking := results.keys() - complete.keys():
            print(f"Not saved, for lack of a peer: {', '.join(sorted(lacking))}", file=sys.stderr)
        if not complete:
            return 1
        publish(complete)
    else:
        print(f"{PAGE} is unchanged; --report --save merges this run into it", file=sys.stderr)
    return bool(gaps)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit("bench: interrupted; --report shows what was measured")
