"""The Kubernetes API, as its administrator."""

import base64
import tempfile
from pathlib import Path
from typing import Any

import requests
import yaml

from .machine import Failure, until

NAMESPACE = "bench"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
KURYR = "/apis/openstack.org/v1"

config = yaml.safe_load(Path("/etc/kubernetes/admin.conf").read_text())
user = config["users"][0]["user"]
certificate = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115 (needed until exit)
certificate.write(base64.b64decode(user["client-certificate-data"]) + base64.b64decode(user["client-key-data"]))
session = requests.Session()
session.cert, session.verify = certificate.name, "/etc/kubernetes/pki/ca.crt"


def api(method: str, path: str, body: dict[str, Any] | None = None) -> Any:
    headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
    url = config["clusters"][0]["cluster"]["server"] + path
    reply = session.request(method, url, json=body, headers=headers, timeout=120)
    if not reply.ok:
        raise Failure(f"{method} {path}: {reply.status_code} {reply.text}")
    return reply.json()


def pods(selector: str) -> list[Any]:
    return list(api("GET", f"{CORE}/pods?labelSelector={selector}")["items"])


def enter_namespace() -> None:
    if not api("GET", f"/api/v1/namespaces?fieldSelector=metadata.name={NAMESPACE}")["items"]:
        api("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
    until("the namespace has its account", lambda: api("GET", f"{CORE}/serviceaccounts")["items"])
