"""Times whichever pod network the lab has, from outside, and prints one JSON object.

Usage: lab on node1 python3 /lab/bench.py [pods] [burst] [service] [policy]

A pod's start is the time from its creation to the arrival of its first TCP connection. It tries
once, so a pod that starts before its network works shows as a slow one.
"""

import base64
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import requests
import yaml

Figures = dict[str, float]

LISTENER = ("10.250.0.11", 9000)  # node1's own Neutron port
NODE = os.environ.get("NODE", "node1")  # where the pods run; `policy` needs node1
SEQUENTIAL, BURST, BACKENDS = 10, 50, 10
NAMESPACE = f"bench-{uuid.uuid4().hex[:6]}"
CORE = f"/api/v1/namespaces/{NAMESPACE}"

config = yaml.safe_load(Path("/etc/kubernetes/admin.conf").read_text())
user = config["users"][0]["user"]
certificate = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115 (needed until exit)
certificate.write(base64.b64decode(user["client-certificate-data"]) + base64.b64decode(user["client-key-data"]))
session = requests.Session()
session.cert, session.verify = certificate.name, "/etc/kubernetes/pki/ca.crt"
arrivals: dict[str, tuple[float, str]] = {}  # pod name -> (time, address)


def api(method: str, path: str, body: dict[str, Any] | None = None) -> Any:
    reply = session.request(method, config["clusters"][0]["cluster"]["server"] + path, json=body)
    reply.raise_for_status()
    return reply.json()


def listen(server: socket.socket) -> None:
    while True:
        connection, (address, _) = server.accept()
        with connection:
            arrivals[connection.recv(100).decode().strip()] = (time.monotonic(), address)


def until(condition: Callable[[], object], limit: float = 300) -> float:
    """Seconds until `condition` holds."""
    start = time.monotonic()
    while not condition():
        if time.monotonic() - start > limit:
            sys.exit(f"no success in {limit} s at line {condition.__code__.co_firstlineno}")
        time.sleep(0.02)
    return round(time.monotonic() - start, 2)


def create_pod(name: str, app: str) -> float:
    announce = f"hostname | nc {LISTENER[0]} {LISTENER[1]}"
    script = f"hostname >/www/index.html; httpd -p 8080 -h /www; {announce}; exec sleep inf"
    container = {"name": "main", "image": "lab.test/busybox:1", "command": ["sh", "-c", script]}
    spec = {"nodeName": NODE, "terminationGracePeriodSeconds": 1, "automountServiceAccountToken": False}
    start = time.monotonic()
    api(
        "POST",
        f"{CORE}/pods",
        {"metadata": {"name": name, "labels": {"app": app}}, "spec": spec | {"containers": [container]}},
    )
    return start


def start_pods(app: str, count: int, first: int = 0) -> list[float]:
    started = {f"{app}-{n}": create_pod(f"{app}-{n}", app) for n in range(first, first + count)}
    until(lambda: started.keys() <= arrivals.keys())
    return [arrivals[name][0] - start for name, start in started.items()]


def spread(times: list[float]) -> Figures:
    return {"median_s": round(statistics.median(times), 2), "max_s": round(max(times), 2)}


def fetch(address: str, port: int) -> str | None:
    try:
        with socket.create_connection((address, port), 0.1) as connection:
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return connection.makefile().read().split()[-1]
    except (OSError, IndexError):
        return None


def pods() -> Figures:
    first = start_pods("first", 1)[0]
    times = []
    for n in range(SEQUENTIAL):
        time.sleep(3)  # lets a pool refill
        times += start_pods("one", 1, n)
    return {"first_in_namespace_s": round(first, 2)} | spread(times)


def burst() -> Figures:
    return spread(start_pods("burst", BURST))


def service() -> Figures:
    start_pods("web", BACKENDS)
    until(lambda: all(p["status"].get("podIP") for p in api("GET", f"{CORE}/pods?labelSelector=app=web")["items"]))
    time.sleep(2)
    spec = {"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]}
    vip = api("POST", f"{CORE}/services", {"metadata": {"name": "web"}, "spec": spec})["spec"]["clusterIP"]
    seen: set[str] = set()

    def served(count: int) -> bool:
        seen.update(filter(None, (fetch(vip, 80) for _ in range(1 if not seen else 5))))
        return len(seen) >= count

    first = until(lambda: served(1))
    every = first + until(lambda: served(BACKENDS))
    start_pods("web", 1, BACKENDS)
    return {
        "first_reply_s": first,
        "all_backends_s": round(every, 2),
        "new_backend_s": until(lambda: served(BACKENDS + 1)),
    }


def policy() -> Figures:
    """Time for a deny-all policy to close ten pods to a pod of the same namespace, and to reopen them."""
    start_pods("target", BACKENDS)
    start_pods("client", 1)
    targets = [arrivals[f"target-{n}"][1] for n in range(BACKENDS)]
    spaces = Path("/run/netns").iterdir()
    client = next(
        s.name for s in spaces if f" {arrivals['client-0'][1]}/" in subprocess.getoutput(f"ip -n {s.name} -o addr")
    )
    probe = "".join(f"(timeout 0.3 socat -u /dev/null TCP:{ip}:8080 2>/dev/null && echo) & " for ip in targets) + "wait"

    def reachable() -> int:
        return subprocess.run(["ip", "netns", "exec", client, "sh", "-c", probe], capture_output=True).stdout.count(
            b"\n"
        )

    until(lambda: reachable() == BACKENDS)
    path = f"/apis/networking.k8s.io/v1/namespaces/{NAMESPACE}/networkpolicies"
    api("POST", path, {"metadata": {"name": "deny"}, "spec": {"podSelector": {"matchLabels": {"app": "target"}}}})
    closed = until(lambda: reachable() == 0)
    api("DELETE", f"{path}/deny")
    return {"close_s": closed, "reopen_s": until(lambda: reachable() == BACKENDS)}


def cloud_calls() -> int:
    logs = Path("/log/neutron.log").read_text() + Path("/log/octavia.log").read_text()
    return len(re.findall(r"(?:GET|POST|PUT|DELETE) /v2", logs))


def kuryr_memory_mib() -> int:
    """Proportional memory of every process in the lab whose program has 'kuryr' or 'privsep' in its name."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if re.search("kuryr|privsep", (process / "comm").read_text()):
                total += sum(map(int, re.findall(r"^Pss: +(\d+)", (process / "smaps_rollup").read_text(), re.M)))
        except OSError:
            continue
    return round(total / 1024)


threading.Thread(target=listen, args=(socket.create_server(LISTENER, backlog=256),), daemon=True).start()
api("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
until(lambda: api("GET", f"{CORE}/serviceaccounts")["items"])
report: dict[str, Figures] = {}
for name in sys.argv[1:] or ["pods", "burst", "service"]:
    before = cloud_calls()
    report[name] = {"pods": pods, "burst": burst, "service": service, "policy": policy}[name]()
    report[name]["cloud_calls"] = cloud_calls() - before
    print(name, report[name], file=sys.stderr)
print(json.dumps(report | {"memory_mib": kuryr_memory_mib()}))
