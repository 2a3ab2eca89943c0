"""Connections from inside a pod's network, to time when a policy takes hold."""

import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import workload
from .machine import Failure, until

NETWORKS = Path("/run/netns")
PERIOD_S = 0.1
SILENCE_S = 0.9  # so that a slow reply does not count as none; TCP tries again after a second
LIMIT_S = 120


def answers(address: str, timeout: float) -> bool:
    try:
        socket.create_connection((address, workload.HTTP_PORT), timeout).close()
    except TimeoutError:
        return False
    return True


def moment(address: str, is_open: bool) -> float:
    """When the first attempt with this outcome began, so that the wait for its outcome does not count."""
    began = 0.0

    def as_wanted() -> bool:
        nonlocal began
        began = time.time()
        return answers(address, PERIOD_S if is_open else SILENCE_S) == is_open

    # An attempt that gets no reply is its own pause.
    until(f"{address} is {'open' if is_open else 'closed'}", as_wanted, LIMIT_S, pause=0 if is_open else PERIOD_S)
    return began


class Client:
    """A new pod on node1."""

    def __init__(self, name: str) -> None:
        before = set(NETWORKS.glob("*"))
        workload.start([name])
        new = set(NETWORKS.glob("*")) - before
        if len(new) != 1:
            raise Failure(f"{len(new)} networks appeared with the pod {name}")
        self.network = new.pop()

    def sees(self, addresses: Sequence[str], *, is_open: bool, after: Callable[[], object] = lambda: None) -> float:
        """The moment at which the last of the addresses changed. It probes while `after` runs."""
        with ThreadPoolExecutor(len(addresses), initializer=workload.enter_network, initargs=(self.network,)) as lanes:
            moments = [lanes.submit(moment, address, is_open) for address in addresses]
            after()
            return max(each.result() for each in moments)
