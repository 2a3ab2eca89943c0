"""Scenarios about policies."""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from . import peer, workload
from .cloud import neutron, settle
from .kube import KURYR, NAMESPACE, api
from .machine import Failure, Figures, until
from .peer import NEAR, NODE
from .pods import CALLS_AT_ONCE
from .probe import Client
from .workload import BACKENDS, SPARE, arrivals

POLICIES = f"/apis/networking.k8s.io/v1/namespaces/{NAMESPACE}/networkpolicies"
CLUSTER_POLICIES = "/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies"
IDENTITIES = f"{KURYR}/namespaces/{NAMESPACE}/kuryridentities"
CYCLES, STARTS = 3, 5
NO_SWEEP_S = 3600

Action = Callable[[], object]


def prepare(*own_pods: str) -> None:
    if not peer.has_policy():
        raise Failure("this scenario needs 'lab deploy namespaces' or '/lab/peer kuryr pool policy'")
    api("DELETE", POLICIES)
    workload.remove(own_pods)


def isolate(app: str, *ingress: object) -> None:
    spec = {"podSelector": {"matchLabels": {"app": app}}, "ingress": ingress}
    api("POST", POLICIES, {"metadata": {"name": app}, "spec": spec})


def node_ports() -> list[Any]:
    return list(api("GET", f"{KURYR}/kuryrnodes/{NODE}")["spec"]["ports"])


def port_of(pod: str) -> Any:
    holders = ((port, port.get("holder") or {}) for port in node_ports())
    return next(port for port, holder in holders if (holder.get("namespace"), holder.get("name")) == (NAMESPACE, pod))


class NeutronAlone:
    """The calls that ours needs, on the same ports. A policy must have made the node's group and the halves."""

    def __init__(self) -> None:
        node = api("GET", f"/api/v1/nodes/{NODE}")["metadata"]["uid"]
        shared = {f"node.{node}": "all", "defaults": "egress"}
        self.shared = [api("GET", f"{KURYR}/kuryrgroupsets/{it}")["spec"]["groups"][key] for it, key in shared.items()]
        self.ports = [port_of(name)["id"] for name in BACKENDS]
        self.made: list[str] = []
        neutron("GET", f"ports/{self.ports[0]}")  # logs in

    def carry(self, groups: list[str]) -> None:
        def update(port: str) -> None:
            neutron("GET", f"ports/{port}")
            neutron("PUT", f"ports/{port}", {"port": {"security_groups": groups}})

        with ThreadPoolExecutor(CALLS_AT_ONCE) as calls:
            list(calls.map(update, self.ports))

    def close(self) -> None:
        group = neutron("POST", "security-groups", {"security_group": {"name": "bench"}})["security_group"]
        self.made.append(group["id"])
        rules = [f"security-group-rules/{rule['id']}" for rule in group["security_group_rules"]]
        with ThreadPoolExecutor(CALLS_AT_ONCE) as calls:
            list(calls.map(lambda rule: neutron("DELETE", rule), rules))
        self.carry([group["id"], *self.shared])

    def reopen(self) -> None:
        self.carry([os.environ["LAB_POD_SECURITY_GROUP"]])

    def clean_up(self) -> None:
        for group in self.made:
            neutron("DELETE", f"security-groups/{group}")


def deny_all() -> Figures:
    """Time for a deny-all policy to close ten pods to a pod of the same namespace, and to reopen them."""
    prepare(SPARE)
    if peer.name() == "ours":  # a sweep would undo what Neutron alone does to the ports
        peer.configure(f"kubernetes.watch_reconcile_period={NO_SWEEP_S}")
    targets, client = workload.addresses(BACKENDS), Client(SPARE)
    client.sees(targets, is_open=True)

    def seconds(change: Action, is_open: bool) -> float:
        settle()
        start = time.time()
        return client.sees(targets, is_open=is_open, after=change) - start

    def cycles(count: int, close: Action, reopen: Action) -> list[float]:
        times = [(seconds(close, False), seconds(reopen, True)) for _ in range(count)]
        return [statistics.median(each) for each in zip(*times, strict=True)]

    by_policy = partial(isolate, "web"), partial(api, "DELETE", f"{POLICIES}/web")
    cycles(1, *by_policy)  # makes the groups that all policies share
    figures: Figures = {}
    figures["close_s"], figures["reopen_s"] = cycles(CYCLES, *by_policy)
    if peer.name() == "ours":
        alone = NeutronAlone()
        figures["neutron_close_s"], figures["neutron_reopen_s"] = cycles(CYCLES, alone.close, alone.reopen)
        alone.clean_up()
    return figures


def await_pool_like(pod: str) -> None:
    def kind(port: Any) -> object:
        return port["groups"], port["addresses"][0]["subnet"]

    def is_filled() -> bool:
        wanted = kind(port_of(pod))
        idle = {port["id"] for port in node_ports() if port["state"] == "Idle" and kind(port) == wanted}
        return bool(idle) and idle <= peer.plugged_ports()

    until(f"the node has plugged idle ports like that of {pod}", is_filled, 60, pause=0.2)
    settle()


def warm_start(name: str, like: str) -> float:
    await_pool_like(like)
    created = workload.start([name])
    return arrivals[NEAR][name] - created[name]


def pods_under_policy() -> Figures:
    """A policy lets only the visitors reach the guarded pods. No policy selects the visitors or the plain pods."""
    guarded, plain, visitors = ([f"{app}-{n}" for n in range(STARTS + 1)] for app in ("guarded", "plain", "visitor"))
    prepare(*guarded, *plain, *visitors)
    stranger = Client(plain[0])
    isolate("guarded", {"from": [{"podSelector": {"matchLabels": {"app": "visitor"}}}]})
    settle()
    server = workload.addresses(guarded[:1])

    def admission(name: str) -> float:
        await_pool_like(plain[0])
        return Client(name).sees(server, is_open=True) - arrivals[NEAR][name]

    admission(visitors[0])  # shows that the server has all its groups
    pairs = zip(guarded[1:], plain[1:], strict=True)
    under, without = zip(*((warm_start(a, guarded[0]), warm_start(b, plain[0])) for a, b in pairs), strict=True)
    admissions = [admission(name) for name in visitors[1:]]
    stranger.sees(workload.addresses(guarded), is_open=False)  # or the figures would be those of no policy
    return {
        "under_policy_s": statistics.median(under),
        "without_policy_s": statistics.median(without),
        "admitted_s": statistics.median(admissions),
        "admitted_max_s": max(admissions),
    }


def set_guardrails() -> None:
    """Ten for every pod of the namespace, in both tiers and directions. One keeps the strangers from all of them."""
    own = {"matchLabels": {"kubernetes.io/metadata.name": NAMESPACE}}
    for n in range(10):
        app = "stranger" if n == 0 else f"other-{n}"
        peers = [{"pods": {"namespaceSelector": own, "podSelector": {"matchLabels": {"app": app}}}}]
        action = ("Deny", "Accept", "Pass")[n % 3]
        direction, side = ("egress", "to") if n % 2 else ("ingress", "from")
        rules = {direction: [{"action": action, side: peers}]}
        spec = {"tier": "Admin" if n < 7 else "Baseline", "priority": n, "subject": {"namespaces": own}, **rules}
        kind = {"apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy"}
        api("POST", CLUSTER_POLICIES, {**kind, "metadata": {"name": f"bench-{n}"}, "spec": spec})
    kind, selector = {"apiVersion": "openstack.org/v1", "kind": "KuryrIdentity"}, {"matchLabels": {"app": "known"}}
    api("POST", IDENTITIES, {**kind, "metadata": {"name": "known"}, "spec": {"podSelector": selector}})
    until("the identity has its group", lambda: "status" in api("GET", f"{IDENTITIES}/known"), 60, pause=0.2)


def pods_under_guardrails() -> Figures:
    """Cluster policies bear on every pod, so the starts without them come before and after."""
    before, known, after = ([f"{app}-{n}" for n in range(STARTS + 1)] for app in ("before", "known", "after"))

    def starts(names: list[str]) -> list[float]:
        workload.start(names[:1])
        return [warm_start(name, names[0]) for name in names[1:]]

    prepare("stranger-0", *before, *known, *after)
    without, stranger = starts(before), Client("stranger-0")
    workload.remove(before)
    try:
        set_guardrails()
        settle()
        under = starts(known)
        # Or the figure would be that of no policy and no identity.
        stranger.sees(workload.addresses(known), is_open=False)
        if api("GET", f"{IDENTITIES}/known")["status"]["securityGroupId"] not in port_of(known[-1])["groups"]:
            raise Failure("the pods lack their identity")
        workload.remove(known)
    finally:
        api("DELETE", CLUSTER_POLICIES)
        api("DELETE", IDENTITIES)
    until("the groups have gone", lambda: "cluster" not in group_sets(), 120, pause=0.5)
    without += starts(after)
    workload.remove(["stranger-0", *after])
    return {"under_s": statistics.median(under), "without_s": statistics.median(without)}


def group_sets() -> list[str]:
    return [record["metadata"]["name"] for record in api("GET", f"{KURYR}/kuryrgroupsets")["items"]]
