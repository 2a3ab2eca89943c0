"""The scenarios, and their results as a run leaves them and as the docs keep them."""

import json
from pathlib import Path
from typing import Any, TypedDict

PEERS = ("floor", "kube-proxy", "original", "ours")
POD_NETWORKS = ("floor", "original", "ours")

# For each scenario, what each of its peers runs. In this order, peers meet a scenario with the same pods on the node.
SCENARIOS: dict[str, dict[str, str]] = {
    "cold": {"floor": "pods", "ours": "cold"},
    "churn": {"ours": "churn"},
    "pods": dict.fromkeys(POD_NETWORKS, "pods"),
    "service": dict.fromkeys(("original", "ours"), "service"),
    "service-10": dict.fromkeys(("original", "ours"), "service-10"),
    "burst": dict.fromkeys(POD_NETWORKS, "burst"),
    "memory": dict.fromkeys(("original", "ours"), "memory"),
    "burst-stocked": {"floor": "burst", "ours": "burst-stocked"},
    "service-500": dict.fromkeys(("original", "ours"), "service-500"),
    "service-rolling": {"ours": "service-rolling"},
    "idle": {"ours": "idle"},
    "service-flood": {"ours": "service-flood"},
    "services": dict.fromkeys(("kube-proxy", "ours"), "services"),
    "services-10000": dict.fromkeys(("kube-proxy", "ours"), "services-10000"),
    "namespace": {"floor": "pods", "original": "namespace", "ours": "namespace"},
    "guardrails": {"ours": "guardrails"},
    "policy-pods": {"ours": "policy-pods"},
    "policy": dict.fromkeys(("original", "ours"), "policy"),
    "namespace-100": {"floor": "pods", "ours": "namespace-100"},
    "nested": dict.fromkeys(("floor", "ours"), "nested"),
}
ON_REQUEST = ("service-flood", "services-10000", "namespace-100")
# By step; the others need "flat".
PROFILES = (
    dict.fromkeys(("namespace", "guardrails", "policy-pods", "policy", "namespace-100"), "namespaces")
    | dict.fromkeys(("services", "services-10000"), "services")
    | {"nested": "nested", "memory": "memory"}
)

Figures = dict[str, float]


class Run(TypedDict):
    date: str
    setup: str  # hardware and versions
    scenarios: list[str]
    peers: list[str]
    rounds: int
    partial: bool


class Result(TypedDict):
    date: str
    setup: str
    rounds: dict[str, list[Figures]]  # by peer


Results = dict[str, Result]  # by scenario


def steps(scenarios: list[str], peer: str) -> dict[str, list[str]]:
    """What bench.py runs for a peer, by profile."""
    wanted = {SCENARIOS[name].get(peer) for name in scenarios}
    by_profile: dict[str, list[str]] = {}
    for name in SCENARIOS:
        if name in wanted:
            by_profile.setdefault(PROFILES.get(name, "flat"), []).append(name)
    return by_profile


def raw_file(folder: Path, round_number: int, peer: str, profile: str) -> Path:
    suffix = "" if profile == "flat" else f"-{profile}"
    return folder / f"{round_number}-{peer}{suffix}.json"


def read_run(folder: Path) -> tuple[Run, Results, list[str]]:
    """Also gives a line for each measurement that failed or is missing."""
    run: Run = json.loads((folder / "run.json").read_text())
    results: Results = {}
    gaps = []
    for number in range(1, run["rounds"] + 1):
        for peer in run["peers"]:
            raw: dict[str, Any] = {}
            for profile in steps(run["scenarios"], peer):
                file = raw_file(folder, number, peer, profile)
                raw |= json.loads(file.read_text()) if file.exists() else {}
            for name in run["scenarios"]:
                if peer not in SCENARIOS[name]:
                    continue
                figures = raw.get(SCENARIOS[name][peer], {"error": "not run"})
                if "error" in figures:
                    gaps.append(f"round {number}, {peer}, {name}: {figures['error']}")
                else:
                    result = results.setdefault(name, {"date": run["date"], "setup": run["setup"], "rounds": {}})
                    result["rounds"].setdefault(peer, []).append(figures)
    return run, results, gaps


def on_all_peers(results: Results) -> Results:
    return {name: result for name, result in results.items() if result["rounds"].keys() == SCENARIOS[name].keys()}
