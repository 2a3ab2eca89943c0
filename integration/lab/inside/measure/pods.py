"""Scenarios about pods and their ports."""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

from . import peer, workload
from .cloud import Call, Recording, neutron, settle, settle_balancers
from .kube import NAMESPACE
from .machine import Figures, cpu_seconds, cpu_seconds_of, timed, until
from .peer import FAR, NEAR, NODE
from .workload import BACKENDS, CROWD, RESIDENTS, SPARE, arrivals

DEFAULT_POOL = 10  # what a new node gets
BATCH, CALLS_AT_ONCE = 10, 4  # how ipam-port creates ports
CHURNED = 10
SWEEP_PERIOD_S, SWEEP_GAP_S = 20, 2


def one_by_one(namespace: str = NAMESPACE, after_each: Callable[[], None] = lambda: None) -> Figures:
    """Starts the residents on an empty node, each on a settled machine. The first only warms caches."""
    if peer.name() == "floor" and NODE == "node1" and FAR in workload.listeners():
        peer.route_floor_to_node2()
    recording = Recording()
    created: dict[str, float] = {}
    for name in RESIDENTS:
        settle()
        created |= workload.start([name], workload.listeners(), namespace)
        after_each()
    settle()
    near = [arrivals[NEAR][name] - created[name] for name in BACKENDS]
    waits = [(created[name], max(arrivals[at][name] for at in workload.listeners())) for name in BACKENDS]
    calls = [call for call in recording.neutron() if call.is_for_a_port]
    figures = {
        "first_in_namespace_s": arrivals[NEAR][SPARE] - created[SPARE],
        "median_s": statistics.median(near),
        "max_s": max(near),
        "port_calls_per_start": sum(c.start < end and c.end > start for c in calls for start, end in waits) / len(near),
    }
    if FAR in workload.listeners():
        figures["other_node_median_s"] = statistics.median(arrivals[FAR][name] - created[name] for name in BACKENDS)
    return figures


def warm() -> Figures:
    workload.remove(RESIDENTS + CROWD)
    if peer.name() == "ours":
        peer.fill_pool(len(RESIDENTS) + DEFAULT_POOL)
    return one_by_one()


def create_ports(count: int, made: list[str]) -> None:
    """Ports like Kuryr's, but without the mark that would have it sweep them away."""
    port: dict[str, Any] = {
        "project_id": os.environ["LAB_PROJECT"],
        "network_id": os.environ["LAB_POD_NET"],
        "fixed_ips": [{"subnet_id": os.environ["LAB_POD_SUBNET"]}],
        "security_groups": [os.environ["LAB_POD_SECURITY_GROUP"]],
        "binding:host_id": NODE,
        "device_owner": "compute:kuryr",
        "device_id": "bench",
        "description": "bench",
        "tags": ["bench"],
    }
    if count == 1:
        made.append(neutron("POST", "ports", {"port": port})["port"]["id"])
    else:
        made.extend(each["id"] for each in neutron("POST", "ports", {"ports": [port] * count})["ports"])


def neutron_alone(label: str, batches: list[int]) -> Figures:
    """Times a create call for each batch, and deletes the ports."""
    made: list[str] = []
    neutron("GET", f"networks/{os.environ['LAB_POD_NET']}")  # logs in
    settle()
    with ThreadPoolExecutor(CALLS_AT_ONCE) as calls:
        try:
            return timed(label, lambda: list(calls.map(partial(create_ports, made=made), batches)))
        finally:
            list(calls.map(lambda port: neutron("DELETE", f"ports/{port}"), made))


def cold() -> Figures:
    peer.configure("kubernetes.vif_pool_driver=noop")
    workload.remove(RESIDENTS + CROWD)
    until("the pool is gone", lambda: not peer.idle_ports(), pause=0.2)
    figures = one_by_one()
    return figures | {"port_create_s": statistics.median(neutron_alone("one", [1])["one_s"] for _ in range(3))}


def churn() -> Figures:
    """Each new pod replaces the one before."""
    peer.configure("kubernetes.port_debug=true")
    peer.fill_pool(DEFAULT_POOL)
    settle()
    recording = Recording()
    names = [f"churn-{n}" for n in range(CHURNED)]
    workload.addresses(names[:1])
    for old, new in pairwise(names):
        workload.start([new])
        workload.remove([old])
    workload.remove(names[-1:])
    until("the ports are back in the pool", lambda: len(peer.idle_ports()) >= DEFAULT_POOL, pause=0.2)
    settle()
    return {"port_calls_per_pod": sum(call.is_for_a_port for call in recording.neutron()) / CHURNED}


def idle_seconds(calls: list[Call], since: float) -> float:
    """How long Neutron had no call, from then until it had made the last port."""
    end = max((call.end for call in calls if call.method == "POST" and call.is_for_a_port), default=since)
    idle = 0.0
    for call in sorted((call for call in calls if call.start < end), key=lambda call: call.start):
        idle, since = idle + max(0, call.start - since), max(since, call.end)
    return idle


def processor_times() -> Figures:
    return {
        "cpu_s": cpu_seconds(),
        "kuryr_cpu_s": cpu_seconds_of("kuryr"),
        "switch_cpu_s": cpu_seconds_of("ovs-vswitchd"),
    }


def start_crowd(pool: int) -> Figures:
    if peer.name() == "ours":
        peer.fill_pool(pool)
    settle()
    recording, before = Recording(), processor_times()
    created = workload.start(CROWD)
    times = [arrivals[NEAR][name] - start for name, start in created.items()]
    return {
        "last_s": max(arrivals[NEAR][name] for name in CROWD) - min(created.values()),
        **{name: seconds - before[name] for name, seconds in processor_times().items()},
        "neutron_idle_s": idle_seconds(recording.neutron(), max(created.values())),
        "median_s": statistics.median(times),
        "max_s": max(times),
    }


def leave_only_residents() -> None:
    workload.remove(CROWD)
    workload.addresses(RESIDENTS)


def burst() -> Figures:
    leave_only_residents()
    figures: Figures = {}
    if peer.name() == "ours":
        missing = len(CROWD) - DEFAULT_POOL
        figures |= neutron_alone("neutron_bulk", [missing])
        figures |= neutron_alone("neutron_batches", [min(BATCH, missing - n) for n in range(0, missing, BATCH)])
    return figures | start_crowd(DEFAULT_POOL)


def stocked_burst() -> Figures:
    leave_only_residents()
    return start_crowd(len(CROWD))


def stray_reads(calls: list[Call]) -> int:
    """The reads that belong to no run of calls with a sweep's listing in it."""
    runs: list[list[Call]] = []
    for call in calls:
        if not runs or call.start - max(earlier.end for earlier in runs[-1]) > SWEEP_GAP_S:
            runs.append([])
        runs[-1].append(call)
    return sum(not call.is_write for run in runs if not any(call.is_sweep for call in run) for call in run)


def idle() -> Figures:
    workload.addresses(RESIDENTS)
    peer.configure(f"kubernetes.watch_reconcile_period={SWEEP_PERIOD_S}")
    recording, end = Recording(), time.monotonic() + SWEEP_PERIOD_S

    def swept() -> bool:
        return time.monotonic() > end and any(call.is_sweep and "/ports" in call.path for call in recording.neutron())

    until("a period has passed, with its sweep", swept, 3 * SWEEP_PERIOD_S, pause=0.5)
    settle_balancers()
    calls = recording.calls()
    writes = sum(call.is_write for call in calls)
    return {"writes": writes, "reads": len(calls) - writes, "stray_reads": stray_reads(calls)}
