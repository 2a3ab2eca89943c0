"""The pod network under test: which it is and, if it is ours, its settings and its pool."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from .cloud import neutron, settle_balancers
from .kube import KURYR, api
from .machine import Failure, on_control, run, until

NODE = os.environ.get("NODE", "node1")  # where the pods run; those about policy need node1
NEAR, FAR = "10.250.0.11", "10.250.0.12"  # the Neutron ports of node1 and node2
OVERLAY = Path("/data/kustomize/overlays/lab")

changed_settings: list[str] = []


@cache
def name() -> str:
    if api("GET", "/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name=kuryr")["items"]:
        return "ours"
    return "floor" if Path("/etc/cni/net.d/10-floor.conf").exists() else "original"


def profile() -> str:
    """The one that ours was last deployed with."""
    return Path(yaml.safe_load((OVERLAY / "kustomization.yaml").read_text())["resources"][0]).name


def has_namespace_subnets() -> bool:
    if name() == "original":
        return "pod_subnets_driver = namespace" in Path("/data/kuryr.conf").read_text()
    return name() == "ours" and profile() == "namespaces"


def has_policy() -> bool:
    if name() == "original":
        return "pod_security_groups_driver = policy" in Path("/data/kuryr.conf").read_text()
    return name() == "ours" and profile() == "namespaces"


def configure(*settings: str) -> None:
    """Redeploys ours with these settings, in place of those of an earlier call."""
    if list(settings) == changed_settings:
        return
    if name() != "ours":
        raise Failure("this scenario needs 'lab deploy'")
    changed_settings[:] = settings
    on_control("/lab/deploy", profile(), *settings)
    settle_balancers()


def is_nested() -> bool:
    return Path(f"/data/{NODE}/key").exists()


def ledger() -> list[Any]:
    return list(api("GET", f"{KURYR}/kuryrnodes/{NODE}")["spec"].get("ports", []))


def idle_ports(subnet: str | None = None) -> set[str]:
    ports = ledger()
    if subnet:
        ports = [port for port in ports if any(address["subnet"] == subnet for address in port["addresses"])]
    return {port["id"] for port in ports if port["state"] == "Idle"}


def plugged_ports() -> set[str]:
    if is_nested():
        return {port["id"] for port in ledger() if port.get("active")}
    find = "ovs-vsctl --bare --columns=external_ids find Interface external_ids:ovn-installed=true"
    words = run("/lab/on", NODE, *find.split()).split()
    return {word.removeprefix("iface-id=") for word in words if word.startswith("iface-id=")}


def fill_pool(size: int) -> None:
    """Leaves the node with `size` plugged idle ports. The size is not left pinned, or each pod would cause a refill."""

    def is_filled() -> bool:
        idle = idle_ports()
        return len(idle) == size and idle <= plugged_ports()

    on_control("/data/bin/kuryr", "pool", "fill", NODE, "--size", str(size))
    try:
        until(f"{size} idle ports are plugged", is_filled, pause=0.2)
    finally:
        on_control("/data/bin/kuryr", "pool", "reset", NODE)


def route_floor_to_node2() -> None:
    """Lets node1 forward for the floor's pods through its own Neutron port, over the tunnel that Kuryr's pods use."""
    pods = "10.99.1.0/24"
    [port] = neutron("GET", f"ports?fixed_ips=ip_address={NEAR}")["ports"]
    neutron("PUT", f"ports/{port['id']}", {"port": {"allowed_address_pairs": [{"ip_address": pods}]}})
    run("/lab/on", "node2", "ip", "route", "replace", pods, "via", NEAR)
