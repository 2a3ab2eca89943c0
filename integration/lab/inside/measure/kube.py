"""The Kubernetes API, as its administrator."""

import base64
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import requests
import yaml

from .machine import Failure, until

NAMESPACE = "bench"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
KURYR = "/apis/openstack.org/v1"

config = yaml.safe_load(Path("/etc/kubernetes/admin.conf").read_text())
server, user = config["clusters"][0]["cluster"]["server"], config["users"][0]["user"]
certificate = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115 (needed until exit)
certificate.write(base64.b64decode(user["client-certificate-data"]) + base64.b64decode(user["client-key-data"]))
session = requests.Session()
session.cert, session.verify = certificate.name, "/etc/kubernetes/pki/ca.crt"


def api(method: str, path: str, body: dict[str, Any] | None = None) -> Any:
    headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
    reply = session.request(method, server + path, json=body, headers=headers, timeout=120)
    if not reply.ok:
        raise Failure(f"{method} {path}: {reply.status_code} {reply.text}")
    return reply.json()


def watch(path: str, limit: int) -> Iterator[Any]:
    """Every version of every object in a collection, from the present ones on, for `limit` seconds."""
    with session.get(f"{server}{path}?watch=true&timeoutSeconds={limit}", stream=True, timeout=limit) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines(chunk_size=None):
            yield json.loads(line)["object"]


def pods(selector: str) -> list[Any]:
    return list(api("GET", f"{CORE}/pods?labelSelector={selector}")["items"])


def await_account(namespace: str) -> None:
    """No pod is admitted without it."""
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts"
    until("the namespace has its account", lambda: api("GET", path)["items"])


def new_namespace() -> str:
    name: str = api("POST", "/api/v1/namespaces", {"metadata": {"generateName": f"{NAMESPACE}-"}})["metadata"]["name"]
    await_account(name)
    return name


def enter_namespace() -> None:
    if not api("GET", f"/api/v1/namespaces?fieldSelector=metadata.name={NAMESPACE}")["items"]:
        api("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
    await_account(NAMESPACE)
