"""The scenario about NetworkPolicy."""

import subprocess
import time
from pathlib import Path

from . import workload
from .kube import NAMESPACE, api
from .machine import Figures, run, until
from .workload import BACKENDS, HTTP_PORT, RESIDENTS


def deny_all() -> Figures:
    """Time for a deny-all policy to close ten pods to a pod of the same namespace, and to reopen them."""
    spare, *targets = workload.addresses(RESIDENTS)
    client = next(s.name for s in Path("/run/netns").iterdir() if f" {spare}/" in run("ip", "-n", s.name, "-o", "addr"))
    probe = "".join(f"(timeout 0.3 socat -u /dev/null TCP:{ip}:{HTTP_PORT} 2>/dev/null && echo) & " for ip in targets)

    def time_until_reachable(count: int) -> float:
        start, command = time.time(), ["ip", "netns", "exec", client, "sh", "-c", f"{probe}wait"]
        until(f"{count} pods answer", lambda: subprocess.check_output(command).count(b"\n") == count)
        return time.time() - start

    time_until_reachable(len(BACKENDS))
    path = f"/apis/networking.k8s.io/v1/namespaces/{NAMESPACE}/networkpolicies"
    api("POST", path, {"metadata": {"name": "deny"}, "spec": {"podSelector": {"matchLabels": {"app": "web"}}}})
    closed = time_until_reachable(0)
    api("DELETE", f"{path}/deny")
    return {"close_s": closed, "reopen_s": time_until_reachable(len(BACKENDS))}
