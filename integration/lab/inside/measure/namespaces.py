"""Scenarios about a subnet for each namespace."""

import os
import re
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import requests

from . import kube, peer, pods, workload
from .cloud import neutron, settle, settle_balancers
from .kube import KURYR, api
from .machine import Failure, Figures, until
from .peer import NEAR

SAMPLES = 3
MANY, IDLE_BUDGET, IN_FLIGHT = 100, 100, 4
NODES = ("node1", "node2")
METRICS_PORT = 9654
STARTS = re.compile(r'^kuryr_port_assignments_total\{start="(\w+)"\} (\d+)', re.M)
WATCH_LIMIT_S = 4 * 3600


def require_namespace_subnets() -> None:
    if not peer.has_namespace_subnets():
        raise Failure("this scenario needs 'lab deploy namespaces' or '/lab/peer kuryr pool namespace'")


def first_pod() -> float:
    namespace = kube.new_namespace()
    settle()
    name = f"first-{namespace}"
    created = workload.start([name], workload.listeners(), namespace)
    return workload.arrivals[NEAR][name] - created[name]


def await_pool(namespace: str) -> None:
    if peer.name() != "ours":
        return
    subnet = api("GET", f"{KURYR}/namespaces/{namespace}/kuryrnetworks/{namespace}")["status"]["subnetId"]

    def is_filled() -> bool:
        idle = peer.idle_ports(subnet)
        return bool(idle) and idle <= peer.plugged_ports()

    until("the namespace has plugged idle ports", is_filled, pause=0.2)


def neutron_alone() -> float:
    """Times the calls that give a namespace a routed subnet, and undoes them."""
    router = f"routers/{os.environ['LAB_ROUTER']}"
    neutron("GET", router)  # logs in
    settle()
    start = time.time()
    network = neutron("POST", "networks", {"network": {"name": "bench"}})["network"]["id"]
    subnet = {"network_id": network, "subnetpool_id": os.environ["LAB_SUBNET_POOL"], "ip_version": 4}
    interface = {"subnet_id": neutron("POST", "subnets", {"subnet": subnet | {"enable_dhcp": False}})["subnet"]["id"]}
    neutron("PUT", f"{router}/add_router_interface", interface)
    seconds = time.time() - start
    neutron("PUT", f"{router}/remove_router_interface", interface)
    neutron("DELETE", f"networks/{network}")
    return seconds


def first_and_later_pods() -> Figures:
    require_namespace_subnets()
    settle_balancers()
    firsts = [first_pod() for _ in range(SAMPLES - 1)]
    namespace = kube.new_namespace()
    figures = pods.one_by_one(namespace, partial(await_pool, namespace))
    figures["first_pod_s"] = statistics.median([*firsts, figures.pop("first_in_namespace_s")])
    if peer.name() == "ours":
        figures["neutron_alone_s"] = statistics.median(neutron_alone() for _ in range(SAMPLES))
    return figures


def nested() -> Figures:
    if not peer.is_nested():
        raise Failure("this scenario needs NODE=node3, and 'lab deploy nested' or '/lab/vm 3' and a peer")
    if peer.name() == "ours":
        settle_balancers()
    namespace = kube.new_namespace()
    return pods.one_by_one(namespace, partial(await_pool, namespace))


def port_states(ledger: Any) -> Counter[str]:
    return Counter(port["state"] for port in ledger["spec"].get("ports", []))


class IdlePeak(threading.Thread):
    """Follows the sum of idle ports through every write to a KuryrNode, since polling would miss a short peak."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.peak = 0
        self.start()

    def run(self) -> None:
        idle: dict[str, int] = {}
        for ledger in kube.watch(f"{KURYR}/kuryrnodes", WATCH_LIMIT_S):
            idle[ledger["metadata"]["name"]] = port_states(ledger)["Idle"]
            self.peak = max(self.peak, sum(idle.values()))

    def so_far(self) -> int:
        if not self.is_alive():
            raise Failure("the watch on KuryrNodes ended early")
        return self.peak


def starts() -> Counter[str]:
    """The warm and cold starts that ipam-port's replicas have counted."""
    path = "/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/component=ipam-port"
    total: Counter[str] = Counter()
    for host in {replica["status"]["hostIP"] for replica in api("GET", path)["items"]}:
        reply = requests.get(f"http://{host}:{METRICS_PORT}/metrics", timeout=60)
        reply.raise_for_status()
        total.update({kind: int(count) for kind, count in STARTS.findall(reply.text)})
    return total


def warm_percent(counted: Counter[str], expected: int) -> float:
    if counted.total() < expected:
        raise Failure(f"ipam-port counted {counted.total()} of {expected} starts; did it restart?")
    return 100 * counted["warm"] / counted.total()


def add_first_pod(node: str) -> str:
    namespace = kube.new_namespace()
    workload.start([f"first-{namespace}"], namespace=namespace, node=node)
    return namespace


def replace_first_pod(namespace: str, node: str) -> None:
    """The new pod comes first, as in a rolling update, so it cannot take the old one's port."""
    workload.start([f"later-{namespace}"], namespace=namespace, node=node)
    api("DELETE", f"/api/v1/namespaces/{namespace}/pods/first-{namespace}")


def await_freed_ports() -> None:
    """They can join the pool, and so raise its peak."""

    def none_leaving() -> bool:
        return not any("deletionTimestamp" in pod["metadata"] for pod in api("GET", "/api/v1/pods")["items"])

    def none_on_the_way() -> bool:
        ledgers = map(port_states, api("GET", f"{KURYR}/kuryrnodes")["items"])
        return not any(states["Cooling"] or states["Changing"] for states in ledgers)

    until("the replaced pods are gone", none_leaving, pause=1)
    until("their ports have cooled", none_on_the_way, pause=1)


def first_pod_on_a_spare() -> float:
    """Neutron takes long to route one by now."""

    def has_spare() -> bool:
        networks = api("GET", f"{KURYR}/namespaces/kube-system/kuryrnetworks")["items"]
        spares = [each.get("status", {}) for each in networks if each["metadata"]["name"].startswith("kuryr-spare-")]
        return bool(spares) and all(status.get("routerId") for status in spares)

    until("the spare networks are routed", has_spare, pause=1)
    return first_pod()


def many() -> Figures:
    require_namespace_subnets()
    peer.configure(f"vif_pool.ports_pool_idle_budget={IDLE_BUDGET}")
    nodes = [NODES[number % len(NODES)] for number in range(MANY)]
    idle, before = IdlePeak(), starts()
    with ThreadPoolExecutor(IN_FLIGHT) as lanes:
        namespaces = list(lanes.map(add_first_pod, nodes))
        settle()
        between = starts()
        list(lanes.map(replace_first_pod, namespaces, nodes))
    await_freed_ports()
    after = starts()
    return {
        "peak_idle": idle.so_far(),
        "later_warm_percent": warm_percent(after - between, MANY),
        "all_warm_percent": warm_percent(after - before, 2 * MANY),
        "first_pod_s": statistics.median(first_pod_on_a_spare() for _ in range(SAMPLES)),
    }
