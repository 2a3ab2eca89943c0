"""Scenarios about Services that the nodes translate: ours with no load balancers, or kube-proxy on the floor."""

import ipaddress
import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from . import footprint, pods, services, traffic, workload
from .cloud import settle
from .kube import CORE, NAMESPACE, api
from .machine import Failure, Figures, timed, until
from .sink import BULK_PORT, GREETING_PORTS
from .workload import BACKENDS, HTTP_PORT, RESIDENTS, SPARE

SLICES = f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices"
NEW, AT_ONCE, FEW, MANY, ENDPOINTS = 7, 200, 10, 10_000, 150_000
CHANGES, CHANGE_INTERVAL_S = 200, 0.05
UNUSED = ipaddress.ip_address("10.128.0.1")  # the subnet pool, which the profile `flat` leaves alone
SILENCE_S = 0.01  # a node that does not know a Service yet may just drop its packets
REST_S = 1.5  # kube-proxy waits a second after each change before it takes the next
PRE_STOP_S, LIMIT_S, WRITERS = 2, 1800, 4


def ports(numbers: Sequence[int]) -> list[dict[str, Any]]:
    return [{"name": f"p{position}", "port": number} for position, number in enumerate(numbers)]


def by_hand(name: str, addresses: Sequence[str], numbers: Sequence[int]) -> str:
    """A Service and its EndpointSlice, with the same ports. Gives the cluster IP."""
    service = api("POST", f"{CORE}/services", {"metadata": {"name": name}, "spec": {"ports": ports(numbers)}})
    metadata = {"name": name, "labels": {"kubernetes.io/service-name": name}}
    endpoints = [{"addresses": [address]} for address in addresses]
    api("POST", SLICES, {"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints, "ports": ports(numbers)})
    return str(service["spec"]["clusterIP"])


def fill(count: int, endpoints: int) -> None:
    """Adds Services that nobody calls, with this many endpoints between them, each with an address of its own."""

    def add(number: int) -> None:
        own = range(number * endpoints // count, (number + 1) * endpoints // count)
        by_hand(f"filler-{count}-{number}", [str(UNUSED + offset) for offset in own], [HTTP_PORT])

    with ThreadPoolExecutor(WRITERS) as writers:
        list(writers.map(add, range(count)))


def service_count() -> int:
    page = api("GET", "/api/v1/services?limit=1")
    return int(len(page["items"]) + page["metadata"].get("remainingItemCount", 0))


def traffic_through(name: str, client: workload.Network, backend: str) -> Figures:
    address = by_hand(name, [backend], [GREETING_PORTS[0], BULK_PORT])
    settle()
    return client.call(traffic.compare, backend, address)


def new_service(client: workload.Network) -> float:
    time.sleep(REST_S)
    settle()
    start = time.time()
    _, address = services.create_service("web")
    return client.call(services.await_replies, address, len(BACKENDS), SILENCE_S, 0.002)[1] - start


def many_at_once(client: workload.Network) -> Figures:
    def await_each(addresses: list[str]) -> None:
        for address in addresses:
            services.await_replies(address, 1, SILENCE_S, 0.01)

    time.sleep(REST_S)
    settle()
    return timed(
        "at_once", lambda: client.call(await_each, [services.create_service("web")[1] for _ in range(AT_ONCE)])
    )


def among_few() -> Figures:
    figures = {"warm_start_s": pods.warm()["median_s"]}
    _, backend, *_ = workload.addresses(RESIDENTS)
    client = workload.Network(workload.network_of(SPARE))
    fill(max(FEW - 1 - service_count(), 0), FEW)
    with traffic.sink_in(BACKENDS[0]):
        figures |= traffic_through("few", client, backend)
    figures["new_s"] = statistics.median(new_service(client) for _ in range(NEW))
    rollout = services.roll(client, PRE_STOP_S, lambda _address, _backends: time.sleep(PRE_STOP_S))
    return figures | {f"rollout_{name}": value for name, value in rollout.items()} | many_at_once(client)


def lags(client: workload.Network, targets: dict[str, str]) -> list[float]:
    """Moves each Service to the sink's other port, at a steady pace whether or not the node keeps up."""
    pending: dict[str, float] = {}  # when each write was sent, by cluster IP
    seconds: list[float] = []

    def follow(writer: Future[None]) -> None:
        while not writer.done() or pending:
            for address in list(pending):
                if traffic.greeting(address, GREETING_PORTS[0], 1) != 1:
                    break  # the later ones wait their turn, or their probes would slow the node down
                seconds.append(time.monotonic() - pending.pop(address))
            waited = time.monotonic() - min(list(pending.values()), default=time.monotonic())
            if waited > LIMIT_S:
                raise Failure(f"a change has not reached the node in {LIMIT_S} s")
            time.sleep(0.001 + waited / 100)

    def write() -> None:
        start = time.monotonic()
        for number, (name, address) in enumerate(targets.items()):
            time.sleep(max(start + number * CHANGE_INTERVAL_S - time.monotonic(), 0))
            pending[address] = time.monotonic()
            api("PATCH", f"{SLICES}/{name}", {"ports": ports(GREETING_PORTS[1:])})

    with ThreadPoolExecutor(1) as writers:
        writer = writers.submit(write)
        client.call(follow, writer)
        writer.result()
    return sorted(seconds)


def among_many() -> Figures:
    _, backend, *_ = workload.addresses(RESIDENTS)
    client = workload.Network(workload.network_of(SPARE))
    with traffic.sink_in(BACKENDS[0]):
        figures = timed("fill", lambda: fill(MANY - CHANGES - 1 - service_count(), ENDPOINTS))
        targets = {
            name: by_hand(name, [backend], GREETING_PORTS[:1]) for name in map("moved-{}".format, range(CHANGES))
        }

        def all_answer() -> bool:
            return all(traffic.greeting(address, GREETING_PORTS[0], 1) == 0 for address in targets.values())

        figures |= timed("catch_up", lambda: client.call(until, "the node has caught up", all_answer, LIMIT_S, 0.5))
        figures |= traffic_through("many", client, backend)
        settle()
        seconds = lags(client, targets)
    figures |= {"lag_median_s": statistics.median(seconds), "lag_p99_s": seconds[math.ceil(0.99 * len(seconds)) - 1]}
    settle()
    return figures | {"services": service_count()} | footprint.measure()
