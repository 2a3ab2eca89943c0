"""Scenarios about Services and their load balancers."""

import json
import os
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any

from . import kube, peer, workload
from .cloud import Recording, balancers, octavia, programmed_backends, settle, settle_balancers
from .kube import CORE, KURYR, NAMESPACE, api
from .machine import Failure, Figures, on_control, run, until
from .proxy import CountingProxy
from .workload import BACKENDS, CROWD, HTTP_PORT, RESIDENTS, fetch

FREE_ADDRESS = "10.96.200.1"  # Kubernetes assigns below it, and Neutron starts far from it
VM, VM_ADDRESS = Path("/run/netns/bench"), "10.244.250.250"
SMALL_POOL, LARGE_POOL = 10, 500
REPLICAS, PRE_STOP_S, REQUEST_INTERVAL_S, REQUEST_TIMEOUT_S = 10, 90, 0.05, 2
FLOOD = 200


@cache
def vm() -> workload.Network:
    """A client that depends on Octavia, as pods and nodes do not."""
    if not VM.exists():
        run("/lab/plug", VM.name, os.environ["LAB_POD_NET"], VM_ADDRESS, "eth0", VM.name)
    return workload.Network(VM)


def create_service(app: str | None) -> tuple[str, str]:
    """Gives its name and its cluster IP."""
    spec: dict[str, Any] = {"ports": [{"name": "http", "port": 80, "targetPort": HTTP_PORT}]}
    if app:
        spec["selector"] = {"app": app}
    service = api("POST", f"{CORE}/services", {"metadata": {"generateName": f"{app or 'manual'}-"}, "spec": spec})
    return service["metadata"]["name"], service["spec"]["clusterIP"]


def await_replies(address: str, count: int, timeout: float = 0.1, pause: float = 0.02) -> tuple[float, float]:
    """The times at which the first backend had answered, and `count` different ones."""
    seen: dict[str, float] = {}

    def all_answered() -> bool:
        for _ in range(count):
            if not (name := fetch(address, timeout)):
                break
            seen.setdefault(name, time.time())
        return len(seen) >= count

    until(f"{count} backends answer at {address}", all_answered, pause=pause)
    return min(seen.values()), max(seen.values())


def octavia_alone(backends: list[str], member_subnet: str | None) -> float:
    """Seconds from one populated create until every backend has answered."""
    subnet = {"subnet_id": member_subnet} if member_subnet else {}
    members = [{"address": address, "protocol_port": HTTP_PORT} | subnet for address in backends]
    pool = {"name": "bare", "protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT", "members": members}
    balancer = {
        "name": "bare",
        "provider": "ovn",
        "vip_subnet_id": os.environ["LAB_SERVICE_SUBNET"],
        "vip_address": FREE_ADDRESS,
        "listeners": [{"name": "bare", "protocol": "TCP", "protocol_port": 80, "default_pool": pool}],
    }
    client, start = vm(), time.time()
    replies = client.submit(await_replies, FREE_ADDRESS, len(backends))  # from the call on, as for a Service
    created = octavia("POST", "loadbalancers", {"loadbalancer": balancer})["loadbalancer"]
    _, last = replies.result()
    settle_balancers()
    octavia("DELETE", f"loadbalancers/{created['id']}?cascade=true")
    settle_balancers()
    return last - start


def pool_at(address: str) -> str:
    [balancer] = octavia("GET", f"loadbalancers?vip_address={address}")["loadbalancers"]
    return str(balancer["pools"][0]["id"])


def new_service() -> Figures:
    client, (_, *backends) = vm(), workload.addresses(RESIDENTS)
    if not balancers():  # Octavia's first create is slow, and only ours has made one by now
        octavia_alone(backends[:1], os.environ["LAB_POD_SUBNET"])
    settle_balancers()
    recording, start = Recording(), time.time()
    _, address = create_service("web")
    first, last = client.call(await_replies, address, len(BACKENDS))
    settle_balancers()
    figures = {"first_reply_s": first - start, "all_backends_s": last - start, "writes": recording.octavia_writes()}
    if peer.name() == "ours":
        subnet = octavia("GET", f"pools/{pool_at(address)}/members")["members"][0]["subnet_id"]
        settle()
        figures["bare_create_s"] = octavia_alone(backends, subnet)
    return figures


def subsets(backends: list[str]) -> dict[str, Any]:
    ports = [{"name": "http", "port": HTTP_PORT}]
    return {"subsets": [{"addresses": [{"ip": address} for address in backends], "ports": ports}]}


def await_pool(address: str, backends: list[str], pause: float) -> None:
    expected = set(backends)
    until(f"OVN has {len(expected)} backends", lambda: programmed_backends(address) == expected, 900, pause)


def pad_pool(address: str, padding: list[str]) -> list[dict[str, Any]]:
    """Copies the pool's one member in Octavia's and OVN's databases, since the API takes minutes for hundreds."""
    pool = pool_at(address)
    [model] = octavia("GET", f"pools/{pool}/members")["members"]
    added = {str(uuid.uuid4()): ip for ip in padding}
    kept = "project_id, pool_id, subnet_id, protocol_port, weight, operating_status, enabled, provisioning_status, name"
    kept += ", created_at, updated_at, backup, vnic_type"
    copies = " union all ".join(f"select '{new}' as new, '{ip}' as ip" for new, ip in added.items())
    source = f"member, ({copies}) as copies where id = '{model['id']}'"
    statement = f"insert into member (id, ip_address, {kept}) select new, ip, {kept} from {source}"
    on_control("mariadb", "octavia", "-e", statement)

    everyone = {model["id"]: model["address"]} | added
    entries = ",".join(f"member_{new}_{ip}:{HTTP_PORT}_{model['subnet_id']}" for new, ip in everyone.items())
    columns = {
        f"external_ids:pool_{pool}": entries,
        'external_ids:"neutron:member_status"': json.dumps(dict.fromkeys(everyone, "NO_MONITOR")),
        f'vips:"{address}:80"': ",".join(f"{ip}:{HTTP_PORT}" for ip in everyone.values()),
    }
    [balancer] = octavia("GET", f"loadbalancers?vip_address={address}")["loadbalancers"]
    row = on_control("ovn-nbctl", "--bare", "--columns=_uuid", "find", "load_balancer", f'name="{balancer["id"]}"')
    settings = (f"{column}={json.dumps(value)}" for column, value in columns.items())
    on_control("ovn-nbctl", "set", "load_balancer", row.strip(), *settings)
    return [{"id": new, "ip": ip} for new, ip in everyone.items()]


def seed_original(name: str, address: str, first: list[str], padding: list[str]) -> None:
    """Records the padding as the original would have after a call for each."""
    path = f"{KURYR}/namespaces/{NAMESPACE}/kuryrloadbalancers/{name}"
    until("the original has recorded a member", lambda: api("GET", path)["status"].get("members"), pause=0.3)
    record = api("GET", path)
    model, [endpoint_slice] = record["status"]["members"][0], record["spec"]["endpointSlices"]
    made = [model | member for member in pad_pool(address, padding)]
    endpoint_slice["endpoints"] += [endpoint_slice["endpoints"][0] | {"addresses": [ip]} for ip in padding]
    # In one write, or it would remove the members that its spec lacks.
    api("PATCH", path, {"spec": {"endpointSlices": [endpoint_slice]}, "status": {"members": made}})
    api("PATCH", f"{CORE}/endpoints/{name}", subsets(first + padding))


def seed_ours(name: str, address: str, first: list[str], padding: list[str]) -> None:
    """With lb stopped, or it would undo whichever side is padded first."""
    lb = ("kubectl", "--namespace", "kube-system")
    on_control(*lb, "scale", "deployment/kuryr-lb", "--replicas=0")
    on_control(*lb, "wait", "pods", "--selector", "app.kubernetes.io/component=lb", "--for=delete")
    pad_pool(address, padding)
    api("PATCH", f"{CORE}/endpoints/{name}", subsets(first + padding))
    on_control(*lb, "scale", "deployment/kuryr-lb", "--replicas=1")
    on_control(*lb, "rollout", "status", "deployment/kuryr-lb")


def change_backend(first: list[str], padding: list[str], spare: str) -> Figures:
    """Adds `spare` to a pool, and removes it again."""
    backends = first + padding
    name, address = create_service(None)
    api("POST", f"{CORE}/endpoints", {"metadata": {"name": name}} | subsets(first))
    if padding:
        await_pool(address, first, pause=0.5)
        settle_balancers()
        (seed_original if peer.name() == "original" else seed_ours)(name, address, first, padding)
    await_pool(address, backends, pause=0.5)
    settle_balancers()
    figures: Figures = {}
    for change, wanted in (("add", [*backends, spare]), ("remove", backends)):
        recording, start = Recording(), time.time()
        api("PATCH", f"{CORE}/endpoints/{name}", subsets(wanted))
        await_pool(address, wanted, pause=0.02)
        figures[f"{change}_s"] = time.time() - start
        settle_balancers()
        figures[f"{change}_writes"] = recording.octavia_writes()
    return figures


def small_pool() -> Figures:
    spare, *backends = workload.addresses(RESIDENTS)
    return change_backend(backends[:SMALL_POOL], [], spare)


def large_pool() -> Figures:
    # With the burst's pods, since the original is slow to let go of them.
    spare, first, *_ = workload.addresses(RESIDENTS + CROWD)
    return change_backend([first], [f"10.244.{200 + n // 250}.{1 + n % 250}" for n in range(LARGE_POOL - 1)], spare)


def roll(client: workload.Network, pre_stop_s: int, linger: Callable[[str, list[str]], None]) -> Figures:
    """Requests go on during `linger`, which gets the cluster IP and the new backends."""
    path = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments"
    app = f"roll{int(time.time())}"
    pod = workload.pod_spec(
        "",
        grace=pre_stop_s + 5,
        lifecycle={"preStop": {"sleep": {"seconds": pre_stop_s}}},
        readinessProbe={"tcpSocket": {"port": HTTP_PORT}, "periodSeconds": 1},
    )
    template = {"metadata": {"labels": {"app": app, "version": "old"}}, "spec": pod}
    spec = {"replicas": REPLICAS, "selector": {"matchLabels": {"app": app}}, "template": template}
    api("POST", path, {"metadata": {"name": app}, "spec": spec})
    _, address = create_service(app)
    client.call(await_replies, address, REPLICAS)
    settle_balancers()

    def replaced() -> bool:
        status = api("GET", f"{path}/{app}")["status"]
        done = status.get("updatedReplicas") == status.get("availableReplicas") == REPLICAS
        return done and not kube.pods(f"app={app},version=old")

    replies: list[Future[str | None]] = []
    stop = threading.Event()

    def send() -> None:
        while not stop.wait(REQUEST_INTERVAL_S):
            replies.append(client.submit(fetch, address, REQUEST_TIMEOUT_S))

    sender, start = client.submit(send), time.time()
    try:
        api("PATCH", f"{path}/{app}", {"spec": {"template": {"metadata": {"labels": {"version": "new"}}}}})
        until("the old pods are gone", replaced, pause=0.5)
        seconds = time.time() - start
        linger(address, [pod["status"]["podIP"] for pod in kube.pods(f"app={app}")])
    finally:
        stop.set()
        sender.result()
    figures = {"requests": len(replies), "failed": sum(not reply.result() for reply in replies), "update_s": seconds}
    api("DELETE", f"{path}/{app}")
    until("the new pods are gone", lambda: not kube.pods(f"app={app}"), pause=0.5)
    return figures


def rolling_update() -> Figures:
    # For as long as a dead backend could still be in the pool.
    return roll(vm(), PRE_STOP_S, lambda address, backends: await_pool(address, backends, pause=0.2))


def flood() -> Figures:
    workload.addresses(RESIDENTS)
    proxy = CountingProxy()  # it serves until the program ends, since ours calls it until the next deployment
    peer.configure(f"octavia_defaults.endpoint_override={proxy.url}")
    proxy.most_in_flight = 0  # the old and the new process overlap in a rollout
    recording, start = Recording(), time.time()
    addresses = [create_service("spare")[1] for _ in range(FLOOD)]

    def all_active() -> bool:
        status = balancers()
        return all(status.get(address) == "ACTIVE" for address in addresses)

    until(f"{FLOOD} load balancers are ACTIVE", all_active, 3000, pause=1)
    seconds = time.time() - start
    if not proxy.most_in_flight:
        raise Failure("no call went through the proxy")
    settle_balancers()
    converged = sum(len(programmed_backends(address)) == 1 for address in addresses)
    return {
        "all_active_s": seconds,
        "unconverged": FLOOD - converged,
        "most_in_flight": proxy.most_in_flight,
        "writes": recording.octavia_writes(),
    }
