"""Runs the scenarios, on a fresh lab for each peer and profile in each round."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from datetime import datetime, timezone
from pathlib import Path

from .results import Run, raw_file, steps

LAB = "integration/lab/lab"
RUNS = Path("dist/bench")
INSTALL = {
    ("floor", "flat"): ["exec", "/lab/peer", "floor"],
    ("floor", "nested"): ["exec", "sh", "-c", "/lab/vm 3 && /lab/peer floor"],
    ("kube-proxy", "services"): ["exec", "/lab/peer", "kube-proxy"],
    ("original", "flat"): ["exec", "/lab/peer", "kuryr", "pool"],
    ("original", "namespaces"): ["exec", "/lab/peer", "kuryr", "pool", "policy"],
    ("ours", "flat"): ["deploy", "flat"],
    ("ours", "namespaces"): ["deploy", "namespaces"],
    ("ours", "services"): ["deploy", "flat", "lb.load_balancers=needed"],
    ("ours", "nested"): ["deploy", "nested"],
}
# The same again, so that no other scenario's leftovers count.
INSTALL |= {(peer, "memory"): INSTALL[peer, "namespaces"] for peer in ("original", "ours")}
PACKAGES = {"Neutron": "python3-neutron", "Octavia": "python3-octavia", "OVN": "ovn-central"}


def lab(*arguments: str, quick: bool = False) -> None:
    subprocess.run([LAB, *arguments], check=True, stdout=sys.stderr, env=os.environ | {"LAB_QUICK": str(int(quick))})


def output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def describe_setup(quick: bool) -> str:
    """Needs a running lab."""
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = [
        f"{name} {output(LAB, 'exec', 'dpkg-query', '-Wf', '${source:Upstream-Version}', package)}"
        for name, package in PACKAGES.items()
    ]
    commit = subprocess.getoutput("git describe --always --dirty 2>/dev/null") or "an unknown commit"
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), {memory:.0f} GiB, "
        f"Linux {platform.release().partition('-')[0]}; {output(LAB, 'exec', 'kubelet', '--version')}, "
        f"{', '.join(versions)}; the original 10.0.0; ours at {commit}{', unoptimized' * quick}."
    )


def measure(scenarios: list[str], peers: list[str], rounds: int, partial: bool, quick: bool) -> Path:
    """Gives the folder of the raw results. The last lab stays up, with its logs."""
    now = datetime.now(timezone.utc)
    folder = RUNS / f"{now:%Y%m%d-%H%M%S}"
    peers = [peer for peer in peers if steps(scenarios, peer)]
    labs = [(peer, profile, names) for peer in peers for profile, names in steps(scenarios, peer).items()]
    if "original" in peers:
        lab("build-peer")
    for number in range(1, rounds + 1):
        for peer, profile, names in labs:
            start = time.monotonic()
            print(f"==> Round {number} of {rounds}: {peer}, {profile}", file=sys.stderr)
            lab("up")
            if not folder.exists():
                run = Run(
                    date=f"{now:%Y-%m-%d}",
                    setup=describe_setup(quick),
                    scenarios=scenarios,
                    peers=peers,
                    rounds=rounds,
                    partial=partial,
                )
                folder.mkdir(parents=True)
                (folder / "run.json").write_text(json.dumps(run, indent=1))
            file = raw_file(folder, number, peer, profile)
            try:
                lab(*INSTALL[peer, profile], quick=quick)
                bench = ["env", f"NODE={'node3' if profile == 'nested' else 'node1'}", "python3", "/lab/bench.py"]
                lab("on", "node1", *bench, "--keep-settings", f"--output=/src/{file}", *names)
            except subprocess.CalledProcessError as error:  # the report lists what is missing
                print(f"bench: {error}", file=sys.stderr)
            print(f"==> {peer} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return folder
