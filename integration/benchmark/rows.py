"""The figures and their targets."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from .results import PEERS, Result, Results

SLACK = 1.25
WARM, STOCKED_BURST, BURST_CPU, FIRST_POD = 1.1, 1.15, 1.1, 2
WARM_PERCENT = 90
COLD_ALLOWANCE_S = 0.3
ADMISSION_S = 0.5
OCTAVIA_CONCURRENCY = 4  # the default of [octavia_defaults] max_concurrent_requests
NEARLY = 0.95
IDLE_BUDGET = 100  # what namespace-100 sets
TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass
class Row:
    figure: str
    unit: str  # empty for a count
    result: Result
    values: dict[str, float]  # by peer
    target: str = ""
    limit: float | None = None  # unknown if a peer that it rests on was not run
    alone: tuple[str, float] | None = None  # a yardstick from our own lab, such as the cloud by itself
    key: str = ""  # of the figure in each round, if the values are its medians
    ratios: dict[str, float] = field(init=False)

    def __post_init__(self) -> None:
        others = {peer: value for peer, value in self.values.items() if peer != "ours"}
        others |= dict([self.alone] if self.alone else [])
        comparable = self.unit and "ours" in self.values
        self.ratios = {name: self.values["ours"] / value for name, value in others.items() if comparable and value}

    @property
    def is_rate(self) -> bool:
        """More is better."""
        return self.unit.endswith(("/s", "%"))

    def spread(self, peer: str) -> float | None:
        """From the lowest round to the highest, as a share of the median."""
        samples = [one[self.key] for one in self.result["rounds"].get(peer, []) if self.key in one]
        return (max(samples) - min(samples)) / self.values[peer] if len(samples) > 1 and self.values[peer] else None

    @property
    def met(self) -> bool | None:
        if self.limit is None or "ours" not in self.values:
            return None
        return self.values["ours"] >= self.limit if self.is_rate else self.values["ours"] <= self.limit


def medians(result: Result, key: str) -> dict[str, float]:
    return summarize(result, key, statistics.median)


def summarize(result: Result, key: str, summary: Callable[[list[float]], float]) -> dict[str, float]:
    samples = {peer: [one[key] for one in result["rounds"].get(peer, []) if key in one] for peer in PEERS}
    return {peer: summary(values) for peer, values in samples.items() if values}


def count(result: Result, figure: str, key: str, limit: float | None = None) -> Row:
    """Of the worst round, since a median would hide a failure."""
    target = "" if limit is None else f"≤ {limit}" if limit else "0"
    return Row(figure, "", result, summarize(result, key, max), target, limit)


def seconds(result: Result, figure: str, key: str) -> Row:
    return Row(figure, "s", result, medians(result, key), key=key)


def against(result: Result, figure: str, key: str, peer: str, factor: float, unit: str = "s") -> Row:
    values = medians(result, key)
    limit = factor * values[peer] if peer in values else None
    return Row(figure, unit, result, values, f"≤ {factor} {TIMES} {peer}", limit, key=key)


def against_cloud(result: Result, figure: str, key: str, service: str, alone_keys: list[str]) -> Row:
    alone = min((value for each in alone_keys for value in medians(result, each).values()), default=None)
    name, values = f"{service} alone", medians(result, key)
    target = f"≤ {SLACK} {TIMES} {name}"
    if alone is None:
        return Row(figure, "s", result, values, target, key=key)
    return Row(figure, "s", result, values, target, SLACK * alone, (name, alone), key)


def pods(result: Result) -> Iterator[Row]:
    yield against(result, "Warm pod start, to the same node", "median_s", "floor", WARM)
    yield against(result, "Warm pod start, to another node", "other_node_median_s", "floor", WARM)
    yield count(result, "Port calls while a warm pod starts", "port_calls_per_start", 0)


def nested(result: Result) -> Iterator[Row]:
    yield against(result, "Warm pod start on a nested node", "median_s", "floor", SLACK)
    yield count(result, "↳ port calls meanwhile", "port_calls_per_start", 0)


def churn(result: Result) -> Iterator[Row]:
    yield count(result, "Port calls in a pod's life, with `port_debug`", "port_calls_per_pod", 2)


def cold(result: Result) -> Iterator[Row]:
    values, create = medians(result, "median_s"), medians(result, "port_create_s")
    limit = values["floor"] + create["ours"] + COLD_ALLOWANCE_S if "floor" in values and create else None
    yield Row(
        "Cold pod start", "s", result, values, f"≤ floor + port create + {COLD_ALLOWANCE_S} s", limit, key="median_s"
    )
    yield seconds(result, "↳ Neutron alone, one port create", "port_create_s")


def shares(result: Result) -> Iterator[Row]:
    # The original's processes have other names, and are not counted.
    ours = {peer: value for peer, value in medians(result, "kuryr_cpu_s").items() if peer == "ours"}
    yield Row("↳ of that, Kuryr's services and agents", "s", result, ours, key="kuryr_cpu_s")
    yield seconds(result, "↳ of that, the userspace switch", "switch_cpu_s")


def stocked_burst(result: Result) -> Iterator[Row]:
    yield against(result, "Burst of 50, with 50 in the pool", "last_s", "floor", STOCKED_BURST)
    yield seconds(result, "↳ CPU time of the machine", "cpu_s")
    yield from shares(result)


def burst(result: Result) -> Iterator[Row]:
    ways = {"neutron_bulk": "40 ports in one call", "neutron_batches": "40 ports in 4 calls at once"}
    yield seconds(result, "Burst of 50, default pool", "last_s")
    yield seconds(result, "↳ Neutron idle, from the last pod's creation to the last port's", "neutron_idle_s")
    cpu = seconds(result, "↳ CPU time of the machine", "cpu_s")
    alone = [value for way in ways for value in medians(result, f"{way}_cpu_s").values()]
    cpu.target = f"≤ {BURST_CPU} {TIMES} (floor + Neutron alone)"
    cpu.limit = BURST_CPU * (cpu.values["floor"] + min(alone)) if "floor" in cpu.values and alone else None
    yield cpu
    yield from shares(result)
    for way, words in ways.items():
        yield seconds(result, f"↳ Neutron alone, {words}", f"{way}_s")
        yield seconds(result, "↳ CPU time of the machine for that", f"{way}_cpu_s")


def memory(result: Result) -> Iterator[Row]:
    yield against(result, "Memory of all processes", "pss_mib", "original", 0.25, "MiB")


def idle(result: Result) -> Iterator[Row]:
    yield count(result, "Idle cluster: cloud writes", "writes", 0)
    yield count(result, "Idle cluster: reads outside a sweep", "stray_reads", 0)
    yield count(result, "↳ all reads", "reads")


def service(result: Result) -> Iterator[Row]:
    yield against_cloud(
        result, "New Service, until ten backends answer through Octavia", "all_backends_s", "Octavia", ["bare_create_s"]
    )
    yield seconds(result, "↳ Octavia alone, one populated create", "bare_create_s")
    yield count(result, "↳ writes to Octavia", "writes", 1)


def pool(size: int) -> Callable[[Result], Iterator[Row]]:
    def changes(result: Result) -> Iterator[Row]:
        for change, words in (("add", "added to"), ("remove", "removed from")):
            yield against(result, f"Backend {words} a pool of {size}", f"{change}_s", "original", 1)
            yield count(result, "↳ writes to Octavia", f"{change}_writes", 1)

    return changes


def rolling_update(result: Result) -> Iterator[Row]:
    yield count(result, "Rolling update through Octavia: failed requests", "failed", 0)
    yield count(result, "↳ requests sent", "requests")


def flood(result: Result) -> Iterator[Row]:
    yield seconds(result, "200 Services at once, until all are ACTIVE", "all_active_s")
    yield count(result, "↳ Services that lack a backend then", "unconverged", 0)
    yield count(result, "↳ most calls in flight at Octavia", "most_in_flight", OCTAVIA_CONCURRENCY)


def traffic(result: Result, among: str) -> Iterator[Row]:
    for key, words, unit in (("connections", "New connections", "/s"), ("gbits", "Throughput", "Gbit/s")):
        name, straight = "straight", medians(result, f"{key}_straight")
        alone = (name, straight["ours"]) if "ours" in straight else None
        figure, limit = f"{words} through a cluster IP, among {among} Services", alone and NEARLY * alone[1]
        yield Row(
            figure,
            unit,
            result,
            medians(result, f"{key}_service"),
            f"≥ {NEARLY} {TIMES} {name}",
            limit,
            alone,
            f"{key}_service",
        )
        yield Row("↳ straight to the pod", unit, result, straight, key=f"{key}_straight")


def among_few(result: Result) -> Iterator[Row]:
    yield against(result, "New Service, until ten backends answer a pod", "new_s", "kube-proxy", 0.5)
    yield against(result, "200 Services at once, until each answers a pod", "at_once_s", "kube-proxy", 1)
    yield count(result, "Rollout with a 2 s `preStop`: failed requests", "rollout_failed", 0)
    yield count(result, "↳ requests sent", "rollout_requests")
    yield from traffic(result, "10")
    yield against(result, "Warm pod start, beside the floor with kube-proxy", "warm_start_s", "kube-proxy", SLACK)


def among_many(result: Result) -> Iterator[Row]:
    yield against(result, "EndpointSlice to node, among 10,000 Services: p99", "lag_p99_s", "kube-proxy", 0.25)
    yield seconds(result, "↳ median", "lag_median_s")
    yield from traffic(result, "10,000")
    yield against(result, "Memory of a node's proxy, at 150,000 endpoints", "total_mib", "kube-proxy", 1, "MiB")
    yield Row("↳ its maps or tables", "MiB", result, medians(result, "kernel_mib"))


def first_pod(result: Result, figure: str) -> Row:
    first = seconds(result, figure, "first_pod_s")
    floor = {peer: value for peer, value in medians(result, "median_s").items() if peer == "floor"}
    target, limit = f"≤ {FIRST_POD} {TIMES} floor", FIRST_POD * floor["floor"] if floor else None
    return Row(first.figure, "s", result, first.values | floor, target, limit, key=first.key)


def namespace(result: Result) -> Iterator[Row]:
    yield first_pod(result, "First pod in a new namespace")
    yield seconds(result, "↳ Neutron alone, network, subnet and router interface", "neutron_alone_s")
    yield against(result, "Later pod in that namespace", "median_s", "floor", SLACK)


def many_namespaces(result: Result) -> Iterator[Row]:
    yield count(result, "100 namespaces: most idle ports", "peak_idle", IDLE_BUDGET)
    later, every = (summarize(result, f"{which}_warm_percent", min) for which in ("later", "all"))
    yield Row("↳ warm starts of later pods", "%", result, later)
    yield Row("↳ warm starts of all pods", "%", result, every, f"≥ {WARM_PERCENT} %", WARM_PERCENT)
    yield first_pod(result, "↳ first pod in one more namespace")


def policy(result: Result) -> Iterator[Row]:
    for change, words in (("close", "A policy closes ten pods"), ("reopen", "Its removal reopens them")):
        yield against_cloud(result, words, f"{change}_s", "Neutron", [f"neutron_{change}_s"])
        yield seconds(result, "↳ Neutron alone, the same calls", f"neutron_{change}_s")


def pods_under_policy(result: Result) -> Iterator[Row]:
    name, without = "without one", medians(result, "without_policy_s")["ours"]
    under, target = medians(result, "under_policy_s"), f"≤ {SLACK} {TIMES} {name}"
    yield Row(
        "Warm pod start under a policy", "s", result, under, target, SLACK * without, (name, without), "under_policy_s"
    )
    yield seconds(result, f"↳ {name}", "without_policy_s")
    admitted = medians(result, "admitted_s")
    yield Row("New pod, until an isolated peer admits it", "s", result, admitted, f"≤ {ADMISSION_S} s", ADMISSION_S)
    yield seconds(result, "↳ the slowest", "admitted_max_s")


def pods_under_guardrails(result: Result) -> Iterator[Row]:
    name, without = "without them", medians(result, "without_s")["ours"]
    figure, target = "Warm pod start under ten cluster policies and an identity", f"≤ {SLACK} {TIMES} {name}"
    yield Row(figure, "s", result, medians(result, "under_s"), target, SLACK * without, (name, without), "under_s")
    yield seconds(result, f"↳ {name}", "without_s")


ROWS: dict[str, Callable[[Result], Iterator[Row]]] = {
    "pods": pods,
    "nested": nested,
    "churn": churn,
    "cold": cold,
    "burst-stocked": stocked_burst,
    "burst": burst,
    "namespace": namespace,
    "namespace-100": many_namespaces,
    "policy": policy,
    "policy-pods": pods_under_policy,
    "guardrails": pods_under_guardrails,
    "memory": memory,
    "idle": idle,
    "services": among_few,
    "services-10000": among_many,
    "service": service,
    "service-10": pool(10),
    "service-500": pool(500),
    "service-rolling": rolling_update,
    "service-flood": flood,
}


def rows(results: Results) -> list[Row]:
    return [row for name, make in ROWS.items() if name in results for row in make(results[name]) if row.values]


def quantity(value: float, unit: str) -> str:
    places = {"s": 3, "Gbit/s": 2, "MiB": 1, "/s": 0, "%": 0}
    digits = f"{value:.{places[unit]}f}" if unit else f"{round(value, 2):g}"
    return f"{digits} {unit}".strip()
