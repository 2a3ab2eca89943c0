"""Times whichever pod network the lab has, from outside, and prints one JSON object.

Usage: lab on node1 python3 /lab/bench.py [SCENARIO...]

docs/performance.md has the methods. The pods stay, in the namespace `bench`, for the next scenario or run.
"""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measure import cloud, kube, memory, namespaces, peer, pods, policy, services, translation, workload
from measure.machine import Figures, kuryr_memory_mib

SCENARIOS: dict[str, Callable[[], Figures]] = {
    "pods": pods.warm,
    "nested": namespaces.nested,
    "burst": pods.burst,
    "burst-stocked": pods.stocked_burst,
    "memory": memory.of_all_processes,
    "service": services.new_service,
    "service-10": services.small_pool,
    "service-500": services.large_pool,
    "service-rolling": services.rolling_update,
    "services": translation.among_few,
    "services-10000": translation.among_many,
    "namespace": namespaces.first_and_later_pods,
    "policy-pods": policy.pods_under_policy,
    "guardrails": policy.pods_under_guardrails,
}
# These redeploy ours with settings of their own.
REDEPLOYING: dict[str, Callable[[], Figures]] = {
    "cold": pods.cold,
    "churn": pods.churn,
    "idle": pods.idle,
    "service-flood": services.flood,
    "policy": policy.deny_all,
    "namespace-100": namespaces.many,
}


def measure(name: str) -> Figures:
    start, restless = time.monotonic(), len(cloud.restless)
    if name not in REDEPLOYING:
        peer.configure()
    recording = cloud.Recording()
    figures = (SCENARIOS | REDEPLOYING)[name]() | {
        "cloud_calls": len(recording.calls()),
        "unsettled_starts": len(cloud.restless) - restless,
        "scenario_s": time.monotonic() - start,
    }
    return {figure: round(value, 3) for figure, value in figures.items()}


def main() -> int:
    known = ", ".join(SCENARIOS | REDEPLOYING)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", default=["pods", "burst", "service"], metavar="SCENARIO", help=known)
    parser.add_argument("--output", type=Path, help="also write the figures here, after each scenario")
    parser.add_argument("--keep-settings", action="store_true", help="do not undo the last scenario's deployment")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - (SCENARIOS | REDEPLOYING).keys():
        parser.error(f"no scenario {', '.join(sorted(unknown))}; there are: {known}")

    workload.listen()
    kube.enter_namespace()
    report: dict[str, Any] = {}
    for name in options.scenarios:
        try:
            report[name] = measure(name)
        except Exception as error:  # one scenario's failure must not cost the others their lab
            traceback.print_exc()
            report[name] = {"error": f"{type(error).__name__}: {error}"}
        print(name, report[name], file=sys.stderr)
        if options.output:
            draft = options.output.with_suffix(".part")
            draft.write_text(json.dumps(report, indent=1))
            draft.replace(options.output)
    print(json.dumps(report | {"memory_mib": round(kuryr_memory_mib())}))
    if not options.keep_settings:
        peer.configure()
    return any("error" in figures for figures in report.values())


if __name__ == "__main__":
    sys.exit(main())
