"""Octavia drivers that make an amphora out of a network namespace on node1, in place of a VM.

The rest is Octavia's own: the worker's flows, the Neutron driver and the haproxy templates.
"""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from octavia.amphorae.drivers.haproxy.rest_api_driver import HaproxyAmphoraLoadBalancerDriver
from octavia.common.clients import NeutronAuth
from octavia.compute.drivers.noop_driver.driver import NoopComputeDriver

NODE = "node1"
FILES = Path("/var/lib/octavia")  # the control host and the workers share it


def shell(script: str) -> str:
    done = subprocess.run(["/lab/on", NODE, "bash", "-ec", script], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{script}: {done.stderr}")
    return done.stdout


def space(compute_id: str) -> str:
    return f"amphora-{compute_id[:8]}"


def link(mac: str) -> str:
    return "eth" + mac.replace(":", "")


def neutron() -> Any:
    return NeutronAuth.get_neutron_client().network


def write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def ignore(*_: object, **__: object) -> None:
    pass


class Compute(NoopComputeDriver):
    """Stands in for Nova."""

    def build(self, *args: object, **options: object) -> str:
        compute_id: str = super().build(*args, **options)
        shell(f"ip netns add {space(compute_id)}; ip -n {space(compute_id)} link set lo up")
        return compute_id

    def delete(self, compute_id: str) -> None:
        for port in list(neutron().ports(device_id=compute_id)):
            self.detach_port(compute_id, port.id)
        shell(f"ip netns pids {space(compute_id)} | xargs -r kill; ip netns del {space(compute_id)} || :")

    def attach_network_or_port(
        self, compute_id: str, network_id: str | None = None, ip_address: str | None = None, port_id: str = ""
    ) -> SimpleNamespace:
        port = neutron().update_port(port_id, device_id=compute_id, device_owner="compute:nova", binding_host_id=NODE)
        mtu, tap, mac = neutron().get_network(port.network_id).mtu, f"tap{port_id[:11]}", port.mac_address
        shell(f"""
            ip link add {tap} mtu {mtu} up type veth \
                peer name {link(mac)} mtu {mtu} address {mac} netns {space(compute_id)}
            ip -n {space(compute_id)} link set {link(mac)} up
            ovs-vsctl add-port br-int {tap} \
                -- set interface {tap} external_ids:iface-id={port_id} external_ids:attached-mac={mac}
        """)
        neutron().wait_for_status(port, "ACTIVE", interval=0.2, wait=60)
        return SimpleNamespace(net_id=port.network_id, port_id=port_id, fixed_ips=port.fixed_ips)

    def detach_port(self, compute_id: str, port_id: str) -> None:
        shell(f"ovs-vsctl --if-exists del-port tap{port_id[:11]}; ip link del tap{port_id[:11]} || :")
        neutron().update_port(port_id, device_id="", device_owner="", binding_host_id="")


class Agent:
    """Stands in for the REST agent inside the VM."""

    get_cert_md5sum = get_details = update_agent_config = update_cert_for_rotation = ignore
    upload_udp_config = ignore  # UDP and SCTP would need IPVS

    def get_api_version(self, amphora: Any, **_: object) -> dict[str, str]:
        return {"api_version": "1.0"}

    def get_info(self, amphora: Any, **_: object) -> dict[str, str]:
        return {"haproxy_version": shell("haproxy -v").split()[2]}

    def plug_vip(self, amphora: Any, vip: str, net: dict[str, Any]) -> None:
        ip, dev, length = (
            f"ip -n {space(amphora.compute_id)}",
            link(net["mac_address"]),
            net["subnet_cidr"].split("/")[1],
        )
        # Table 1 keeps replies from the VIP on its own port, even for a client in a member's subnet.
        # The gratuitous ARP tells OVN which port holds the VIP.
        shell(f"""
            {ip} addr replace {net["vrrp_ip"]}/{length} dev {dev}
            {ip} addr replace {vip}/32 dev {dev}
            {ip} route replace default via {net["gateway"]}
            {ip} route replace default via {net["gateway"]} table 1
            {ip} route replace {net["subnet_cidr"]} dev {dev} table 1
            {ip} rule add from {vip} table 1
            ip netns exec {space(amphora.compute_id)} busybox arping -U -c 1 -w 1 -I {dev} -s {vip} {vip} &>/dev/null &
        """)

    def plug_network(self, amphora: Any, port: dict[str, Any]) -> None:
        for fixed in port["fixed_ips"]:
            address = f"{fixed['ip_address']}/{fixed['subnet_cidr'].split('/')[1]}"
            shell(f"ip -n {space(amphora.compute_id)} addr replace {address} dev {link(port['mac_address'])}")

    def upload_cert_pem(self, amphora: Any, balancer: str, name: str, pem: bytes) -> None:
        write(FILES / "certs" / balancer / name, pem)

    def delete_cert_pem(self, amphora: Any, balancer: str, name: str) -> None:
        (FILES / "certs" / balancer / name).unlink(missing_ok=True)

    def upload_config(self, amphora: Any, balancer: str, config: str, **_: object) -> None:
        if (fault := FILES / f"fail-once-{balancer}").exists():
            fault.unlink()
            raise RuntimeError("a test has asked for this push to fail")
        write(FILES / balancer / "haproxy.cfg", config.encode())

    def reload_listener(self, amphora: Any, balancer: str, *_: object, **__: object) -> None:
        config, netns = FILES / balancer / "haproxy.cfg", space(amphora.compute_id)
        if config.exists():  # not so for a UDP listener, whose own ID comes in place of the balancer's
            shell(f"ip netns exec {netns} haproxy -f {config} -sf $(ip netns pids {netns})")

    start_listener = reload_listener

    def delete_listener(self, amphora: Any, balancer: str) -> None:
        if (FILES / balancer).exists():
            shell(f"ip netns pids {space(amphora.compute_id)} | xargs -r kill")
            shutil.rmtree(FILES / balancer)


class Driver(HaproxyAmphoraLoadBalancerDriver):
    def __init__(self) -> None:
        super().__init__()
        self.clients: dict[str, Agent] = dict.fromkeys(self.clients, Agent())
