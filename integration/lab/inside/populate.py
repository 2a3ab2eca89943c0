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
tenant_a, tenant_b = (identity.create_project(name=name, domain_id="default") for name in ("tenant-a", "tenant-b"))

net = openstack.connect(cloud="kuryr").network
# The tests together need more than the default quotas, which only tenant-a keeps.
QUOTAS = ["networks", "subnets", "ports", "routers", "floating_ips", "security_groups", "security_group_rules"]
for roomy in (project.id, tenant_b.id, admin.current_project_id):
    net.update_quota(roomy, **dict.fromkeys(QUOTAS, -1))


def subnet(network: Any, cidr: str, gateway: str, pool: tuple[str, str] | None = None) -> Any:
    version, name = (6, f"{network.name}-v6") if ":" in cidr else (4, network.name)
    options = {"allocation_pools": [{"start": pool[0], "end": pool[1]}]} if pool else {}
    return net.create_subnet(
        name=name,
        network_id=network.id,
        cidr=cidr,
        ip_version=version,
        gateway_ip=gateway,
        is_dhcp_enabled=False,
        **options,
    )


public_net = net.create_network(
    name="public", is_router_external=True, provider_network_type="flat", provider_physical_network="public"
)
pod_net, node_net, service_net = (net.create_network(name=name) for name in ("pods", "nodes", "services"))
subnet(public_net, "192.168.77.0/24", CONTROL, ("192.168.77.100", "192.168.77.250"))
pods = subnet(pod_net, "10.244.0.0/16", "10.244.0.1")
pods_v6 = subnet(pod_net, "fd00:244::/64", "fd00:244::1")
nodes = subnet(node_net, "10.250.0.0/24", "10.250.0.1", ("10.250.0.100", "10.250.0.199"))
nodes_v6 = subnet(node_net, "fd00:250::/64", "fd00:250::1")
# Kubernetes assigns cluster IPs from the start of each, Neutron its own ports from further up.
services = subnet(service_net, "10.96.0.0/16", "10.96.255.254", ("10.96.128.1", "10.96.255.253"))
services_v6 = subnet(service_net, "fd00:96::/64", "fd00:96::1:fffe", ("fd00:96::1:1", "fd00:96::1:fffd"))
router = net.create_router(name="cluster", external_gateway_info={"network_id": public_net.id})
routed = [pods, nodes, services]
if os.environ.get("LAB_ML2") != "ovs":  # its L3 agent needs radvd for any router with an IPv6 subnet
    routed += [pods_v6, nodes_v6, services_v6]
for member in routed:
    net.add_interface_to_router(router, subnet_id=member.id)
pool = net.create_subnet_pool(name="namespaces", prefixes=["10.128.0.0/14"], default_prefix_length=24)
pool_v6 = net.create_subnet_pool(name="namespaces-v6", prefixes=["fd00:128::/48"], default_prefix_length=64)
group = net.create_security_group(name="pods")
for family in ("IPv4", "IPv6"):
    net.create_security_group_rule(security_group_id=group.id, direction="ingress", ethertype=family)

for key, value in {
    "PROJECT": project.id,
    "TENANT_A": tenant_a.id,
    "TENANT_B": tenant_b.id,
    "PUBLIC_NET": public_net.id,
    "POD_NET": pod_net.id,
    "POD_SUBNET": pods.id,
    "POD_SUBNET_V6": pods_v6.id,
    "NODE_NET": node_net.id,
    "NODE_SUBNET": nodes.id,
    "NODE_SUBNET_V6": nodes_v6.id,
    "SERVICE_SUBNET": services.id,
    "SERVICE_SUBNET_V6": services_v6.id,
    "ROUTER": router.id,
    "SUBNET_POOL": pool.id,
    "SUBNET_POOL_V6": pool_v6.id,
    "POD_SECURITY_GROUP": group.id,
}.items():
    print(f"export LAB_{key}={value}")
