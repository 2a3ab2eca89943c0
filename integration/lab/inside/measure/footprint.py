"""The memory that this node's Service proxy takes: as a process, and in the kernel."""

import contextlib
import ctypes
import os
import platform
import re
import signal
import struct
import time
from pathlib import Path

from . import peer
from .machine import Failure, Figures, run, until

PINS = "run/kuryr/agent/bpf"
BPF_CALL, BPF_OBJ_GET = {"x86_64": 321, "aarch64": 280}, 7
FREEING_S = 5  # the kernel frees a table in the background, and nothing tells when it has


def number(text: str, *names: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{'|'.join(names)}):\s+(\d+)", text, re.M)))


def agent() -> Path:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended
            program, *arguments = (process / "cmdline").read_text().split("\0")
            is_here = (process / "ns/net").readlink() == Path("/proc/self/ns/net").readlink()
            if is_here and Path(program).name == "kuryr" and arguments[:1] == ["agent"]:
                return process
    raise Failure("no agent runs on this node")


def describe_pin(path: Path) -> str:
    name = ctypes.create_string_buffer(bytes(path))
    request = struct.pack("QII", ctypes.addressof(name), 0, 0)
    call = ctypes.CDLL(None, use_errno=True).syscall
    if (descriptor := call(BPF_CALL[platform.machine()], BPF_OBJ_GET, request, len(request))) < 0:
        raise Failure(f"cannot open {path}: {os.strerror(ctypes.get_errno())}")
    try:
        return Path(f"/proc/self/fdinfo/{descriptor}").read_text()
    finally:
        os.close(descriptor)


def maps_mib(process: Path) -> float:
    """By the kernel's own account, of those that are pinned or open."""
    descriptions = [describe_pin(path) for path in (process / "root" / PINS).glob("v*/*")]
    for path in (process / "fdinfo").iterdir():
        with contextlib.suppress(OSError):  # it was closed
            descriptions.append(path.read_text())
    sizes = {number(text, "map_id"): number(text, "memlock") for text in descriptions if "map_id:" in text}
    if not sizes:
        raise Failure(f"the agent has no maps in /{PINS}")
    return sum(sizes.values()) / 2**20


def tables_mib(process: Path) -> float:
    """nftables keeps no account, so this ends kube-proxy, deletes its tables and sees what the kernel gets back."""

    def kernel_kib() -> int:
        time.sleep(FREEING_S)
        return number(Path("/proc/meminfo").read_text(), "SUnreclaim", "VmallocUsed", "Percpu")

    os.killpg(int(process.name), signal.SIGKILL)
    until("kube-proxy has ended", lambda: not (process / "exe").exists())
    before = kernel_kib()
    for family in ("ip", "ip6"):
        run("nft", "destroy", "table", family, "kube-proxy")
    return (before - kernel_kib()) / 1024


def measure() -> Figures:
    """The last thing to do with kube-proxy."""
    is_ours = peer.name() == "ours"
    process = agent() if is_ours else Path("/proc", Path(f"/log/{peer.NODE}-kube-proxy.pid").read_text().strip())
    own = number((process / "smaps_rollup").read_text(), "Rss") / 1024
    kernel = maps_mib(process) if is_ours else tables_mib(process)
    return {"process_mib": own, "kernel_mib": kernel, "total_mib": own + kernel}
