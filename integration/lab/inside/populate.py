"""Creates what an operator prepares before installing Kuryr, and prints the IDs as shell variables."""

import os
from typing import Any

import openstack

CONTROL = os.environ["CONTROL"]

admin = openstack.connect(cloud="admin")
identity = admin.identity
for name, kind, port in [("neutron", "network", 9696), ("octavia", "load-balancer", 9876)]:
    service = identity.create_service(name=name, type=kind)
    identity.create_endpoint(
        service_id=service.id, interface="public", region_id="RegionOne", url=f"http://{CONTROL}:{port}"
    )
project = identity.create_project(name="kuryr", domain_id="default")
user = identity.create_user(name="kuryr", password="lab", domain_id="default")
identity.assign_project_role_to_user(project, user, identity.find_role("admin"))

net = openstack.connect(cloud="kuryr").network


def subnet(name: str, cidr: str, pool: tuple[str, str] | None = None, gateway: str = "", **network: object) -> Any:
    parent = net.create_network(name=name, **network)
    options: dict[str, object] = {"allocation_pools": [{"start": pool[0], "end": pool[1]}]} if pool else {}
    if gateway:
        options["gateway_ip"] = gateway
    return net.create_subnet(name=name, network_id=parent.id, cidr=cidr, ip_version=4, is_dhcp_enabled=False, **options)


public = subnet(
    "public",
    "192.168.77.0/24",
    ("192.168.77.100", "192.168.77.250"),
    CONTROL,
    is_router_external=True,
    provider_network_type="flat",
    provider_physical_network="public",
)
pods = subnet("pods", "10.244.0.0/16")
nodes = subnet("nodes", "10.250.0.0/24")
# Kubernetes assigns cluster IPs from the lower half, Neutron its own ports from the upper.
services = subnet("services", "10.96.0.0/16", ("10.96.128.1", "10.96.255.253"), "10.96.255.254")
router = net.create_router(name="cluster", external_gateway_info={"network_id": public.network_id})
for member in (pods, nodes, services):
    net.add_interface_to_router(router, subnet_id=member.id)
pool = net.create_subnet_pool(name="namespaces", prefixes=["10.128.0.0/14"], default_prefix_length=24)
group = net.create_security_group(name="pods")
net.create_security_group_rule(security_group_id=group.id, direction="ingress", ethertype="IPv4")

for key, value in {
    "PROJECT": project.id,
    "PUBLIC_NET": public.network_id,
    "POD_NET": pods.network_id,
    "POD_SUBNET": pods.id,
    "NODE_NET": nodes.network_id,
    "NODE_SUBNET": nodes.id,
    "SERVICE_SUBNET": services.id,
    "ROUTER": router.id,
    "SUBNET_POOL": pool.id,
    "POD_SECURITY_GROUP": group.id,
}.items():
    print(f"export LAB_{key}={value}")
