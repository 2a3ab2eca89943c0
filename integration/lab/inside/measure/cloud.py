"""Neutron, Octavia and OVN: their APIs, their logs, and when they are at rest."""

import json
import os
import re
import socket
import sys
import time
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import requests

from .machine import Failure, busy_cores, on_control, until

CONTROL = os.environ["CONTROL"]
OCTAVIA_PORT = 9876
NEUTRON_LOG, OCTAVIA_LOG = Path("/log/neutron.log"), Path("/log/octavia.log")
NEUTRON_LINE = re.compile(r'^(\S+ \S+) .*"([A-Z]+) (/v2\S*) HTTP/\S+" status: .* time: ([\d.]+)', re.M)
OCTAVIA_LINE = re.compile(r"\[(\w{3} \w{3} +\d+ [\d:]+ \d+)\] ([A-Z]+) (/v2\S*) => .* in (\d+) msecs")

QUIET_S = 1.0
CALM_CORES = 0.7  # a call in progress, which no log shows yet, takes a whole core
PATIENCE_S = 15

restless: list[float] = []  # the load each time that `settle` gave up on a calm machine


@cache
def token() -> str:
    domain = {"domain": {"id": "default"}}
    identity = {"methods": ["password"], "password": {"user": {"name": "kuryr", "password": "lab"} | domain}}
    body = {"auth": {"identity": identity, "scope": {"project": {"name": "kuryr"} | domain}}}
    reply = requests.post(f"http://{CONTROL}:5000/v3/auth/tokens", json=body, timeout=60)
    reply.raise_for_status()
    return reply.headers["X-Subject-Token"]


def request(method: str, url: str, body: dict[str, Any] | None) -> Any:
    reply = requests.request(method, url, json=body, headers={"X-Auth-Token": token()}, timeout=600)
    if not reply.ok:
        raise Failure(f"{method} {url}: {reply.status_code} {reply.text}")
    return reply.json() if reply.content else None


def neutron(method: str, path: str, body: dict[str, Any] | None = None) -> Any:
    return request(method, f"http://{CONTROL}:9696/v2.0/{path}", body)


def octavia(method: str, path: str, body: dict[str, Any] | None = None) -> Any:
    return request(method, f"http://{CONTROL}:{OCTAVIA_PORT}/v2/lbaas/{path}", body)


def balancers() -> dict[str, str]:
    """Provisioning status by address. It comes from the database, since polling the API would slow Octavia down."""
    query = """select coalesce(ip_address, id), provisioning_status from load_balancer
               left join vip on id = load_balancer_id where provisioning_status != 'DELETED'"""
    rows = on_control("mariadb", "--batch", "--skip-column-names", "octavia", "--execute", query)
    return dict(row.split("\t") for row in rows.splitlines())


def programmed_backends(address: str) -> set[str]:
    """The backends that OVN's northbound database has for an address."""
    select = {"op": "select", "table": "Load_Balancer", "where": [], "columns": ["vips"]}
    with socket.create_connection((CONTROL, 6641), 60) as connection:
        connection.sendall(json.dumps({"id": 0, "method": "transact", "params": ["OVN_Northbound", select]}).encode())
        connection_ended, text = False, b""
        # No string in these rows has a brace, so the reply is whole when they balance.
        while not connection_ended and (not text or text.count(b"{") > text.count(b"}")):
            part = connection.recv(1 << 16)
            connection_ended, text = not part, text + part
    return {
        backend.partition(":")[0]
        for row in json.loads(text)["result"][0]["rows"]
        for frontend, backends in row["vips"][1]
        if frontend.startswith(f"{address}:")
        for backend in backends.split(",")
        if backend
    }


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    start: float  # Octavia logs whole seconds
    end: float

    @property
    def is_write(self) -> bool:
        return self.method != "GET"

    @property
    def is_sweep(self) -> bool:
        """Whether it lists all the cluster's ports, groups or load balancers, as no work for one object does."""
        path, _, query = self.path.partition("?")
        listing = path.endswith(("/ports", "/security-groups", "/loadbalancers")) and not self.is_write
        return listing and not re.search(r"(^|&)(id|name|device_id|vip_address)=", query)

    @property
    def is_for_a_port(self) -> bool:
        return self.path.startswith("/v2.0/ports") and not self.is_sweep


class Recording:
    """The calls that end after it is made."""

    def __init__(self) -> None:
        self.offsets = {log: log.stat().st_size for log in (NEUTRON_LOG, OCTAVIA_LOG)}

    def text(self, log: Path) -> str:
        with log.open("rb") as file:
            file.seek(self.offsets[log])
            return file.read().decode(errors="replace")

    def neutron(self) -> list[Call]:
        calls = []
        for stamp, method, path, seconds in NEUTRON_LINE.findall(self.text(NEUTRON_LOG)):
            end = datetime.fromisoformat(stamp).timestamp()
            calls.append(Call(method, path, end - float(seconds), end))
        return calls

    def octavia(self) -> list[Call]:
        calls = []
        for stamp, method, path, milliseconds in OCTAVIA_LINE.findall(self.text(OCTAVIA_LOG)):
            start = datetime.strptime(stamp, "%a %b %d %H:%M:%S %Y").timestamp()
            calls.append(Call(method, path, start, start + int(milliseconds) / 1000))
        return calls

    def calls(self) -> list[Call]:
        return sorted(self.neutron() + self.octavia(), key=lambda call: call.start)

    def octavia_writes(self) -> int:
        return sum(call.is_write for call in self.octavia())


def settle() -> None:
    """Waits until Neutron and Octavia are quiet, and then, for a limited time, until the processors are calm."""
    calm_by = time.monotonic() + PATIENCE_S

    def at_rest() -> bool:
        nonlocal calm_by
        load = busy_cores(0.4)
        if time.time() - max(log.stat().st_mtime for log in (NEUTRON_LOG, OCTAVIA_LOG)) < QUIET_S:
            calm_by = time.monotonic() + PATIENCE_S
            return False
        if load > CALM_CORES and time.monotonic() > calm_by:
            restless.append(load)
            print(f"warning: going on although {load:.1f} cores are busy", file=sys.stderr)
            return True
        return load <= CALM_CORES

    until("the cloud is quiet", at_rest, 600)


def settle_balancers(limit: float = 900) -> None:
    def none_pending() -> bool:
        return not any(status.startswith("PENDING") for status in balancers().values())

    until("no load balancer is pending", none_pending, limit, pause=0.3)
    settle()
