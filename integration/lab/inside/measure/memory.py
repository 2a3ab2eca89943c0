"""The memory of a pod network whose processes all have work."""

from . import policy, services, workload
from .cloud import settle, settle_balancers
from .machine import Figures, kuryr_memory_mib
from .workload import BACKENDS, CROWD, RESIDENTS, SPARE


def of_all_processes() -> Figures:
    policy.prepare()
    workload.addresses(RESIDENTS + CROWD)
    _, address = services.create_service("web")
    workload.Network(workload.network_of(SPARE)).call(services.await_replies, address, len(BACKENDS))
    settle_balancers()
    policy.isolate("web", {"from": [{"podSelector": {"matchLabels": {"app": "spare"}}}]})
    settle()
    return {"pss_mib": kuryr_memory_mib()}
