"""Pods that announce their start with a TCP connection, and serve their name over HTTP."""

import contextlib
import ctypes
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from . import kube
from .kube import CORE, NAMESPACE, api
from .machine import Failure, run, until
from .peer import FAR, NEAR, NODE

LISTENER_PORT, HTTP_PORT = 9000, 8080
CLONE_NEWNET = 0x40000000
SERVE = f"hostname >/www/index.html; httpd -p {HTTP_PORT} -h /www"

# The pods that scenarios find on the node, and leave there.
SPARE = "spare-0"
BACKENDS = [f"web-{n}" for n in range(10)]
RESIDENTS = [SPARE, *BACKENDS]
CROWD = [f"burst-{n}" for n in range(50)]

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")

arrivals: dict[str, dict[str, float]] = {NEAR: {}, FAR: {}}  # listener -> pod -> time


def enter_network(path: Path) -> None:
    """Moves the calling thread there for good."""
    with path.open() as network:
        if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), CLONE_NEWNET):
            raise OSError(f"cannot enter the network {path}: {os.strerror(ctypes.get_errno())}")


class Network(ThreadPoolExecutor):
    """Threads that send their packets from a network namespace."""

    def __init__(self, path: Path) -> None:
        super().__init__(64, initializer=enter_network, initargs=(path,))

    def call(self, work: Callable[Arguments, Outcome], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Outcome:
        return self.submit(work, *args, **kwargs).result()


def network_of(pod: str) -> Path:
    """Of a running pod on this node."""
    [found] = kube.pods(selector([pod]))
    container = found["status"]["containerStatuses"][0]["containerID"].partition("//")[2]
    spec = json.loads(run("ctr", "-n", "k8s.io", "containers", "info", container))["Spec"]
    for namespace in spec["linux"]["namespaces"]:
        if namespace["type"] == "network":
            return Path(namespace["path"])
    raise Failure(f"{pod} has no network of its own")


def open_listener(node: str, address: str) -> socket.socket:
    enter_network(Path(f"/proc/{Path(f'/log/{node}.pid').read_text().strip()}/ns/net"))
    return socket.create_server((address, LISTENER_PORT), backlog=256)


def note_arrival(connection: socket.socket, when: float, listener: str) -> None:
    with connection, contextlib.suppress(OSError):
        arrivals[listener][connection.recv(100).decode().strip()] = when


def accept(server: socket.socket, listener: str) -> None:
    while True:
        # A thread each, so that a pod that is slow to say its name delays no other's time.
        threading.Thread(target=note_arrival, args=(server.accept()[0], time.time(), listener), daemon=True).start()


def listeners() -> list[str]:
    return [NEAR, FAR] if Path("/log/node2.pid").exists() else [NEAR]


def listen() -> None:
    for node, address in zip(("node1", "node2"), listeners(), strict=False):
        with ThreadPoolExecutor(1) as throw_away:
            server = throw_away.submit(open_listener, node, address).result()
        threading.Thread(target=accept, args=(server, address), daemon=True).start()


def pod_spec(script: str, grace: int = 1, **container: object) -> dict[str, Any]:
    command = ["sh", "-c", f"trap 'exit 0' TERM; {SERVE}; {script} sleep inf & wait"]
    return {
        "nodeName": NODE,
        "terminationGracePeriodSeconds": grace,
        "automountServiceAccountToken": False,
        "containers": [{"name": "main", "image": "lab.test/busybox:1", "command": command, **container}],
    }


def start(
    names: Sequence[str], targets: Sequence[str] = (NEAR,), namespace: str = NAMESPACE, node: str = NODE
) -> dict[str, float]:
    """Creates the pods at once and waits for their connections. Gives the time at which each was created."""
    spec = pod_spec("".join(f"hostname | nc {target} {LISTENER_PORT} & " for target in targets)) | {"nodeName": node}
    created = {}
    for name in names:
        for seen in arrivals.values():
            seen.pop(name, None)
        created[name] = time.time()
        metadata = {"name": name, "labels": {"app": name.partition("-")[0], "pod": name}}
        api("POST", f"/api/v1/namespaces/{namespace}/pods", {"metadata": metadata, "spec": spec})
    until("the pods connect", lambda: all(created.keys() <= arrivals[target].keys() for target in targets), 600)
    return created


def selector(names: Iterable[str]) -> str:
    return f"pod in ({','.join(names)})"


def remove(names: Sequence[str]) -> None:
    api("DELETE", f"{CORE}/pods?labelSelector={selector(names)}")
    until("the pods are gone", lambda: not kube.pods(selector(names)), 600, pause=0.25)


def addresses(names: Sequence[str]) -> list[str]:
    """Starts those of the pods that are missing, and waits until Kubernetes knows that all are ready."""
    present = {pod["metadata"]["name"] for pod in kube.pods(selector(names))}
    start([name for name in names if name not in present])
    ready: dict[str, str] = {}

    def all_ready() -> bool:
        for pod in kube.pods(selector(names)):
            if any(c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", [])):
                ready[pod["metadata"]["name"]] = pod["status"]["podIP"]
        return len(ready) == len(names)

    until("the pods are ready", all_ready, pause=0.25)
    return [ready[name] for name in names]


def fetch(address: str, timeout: float = 0.1) -> str | None:
    """The name of the pod that answers on port 80."""
    try:
        with socket.create_connection((address, 80), timeout) as connection:
            connection.settimeout(max(timeout, 0.1))
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return connection.makefile().read().split()[-1]
    except (OSError, IndexError):
        return None
