"""Connections and bytes from one pod to another, straight and through a cluster IP."""

import contextlib
import socket
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Iterator

from . import sink, workload
from .machine import Failure, Figures, until

WINDOW_S, PAIRS = 0.1, 40
RESET = struct.pack("ii", 1, 0)  # for SO_LINGER


@contextlib.contextmanager
def sink_in(pod: str) -> Iterator[None]:
    command = ["nsenter", f"--net={workload.network_of(pod)}", sys.executable, "-IS", sink.__file__]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise Failure(f"the sink in {pod} did not start")
            yield
        finally:
            process.kill()


def greeting(address: str, port: int, timeout: float) -> int | None:
    """Which of the sink's greeting ports answers."""
    with contextlib.suppress(OSError, IndexError), socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET)
        connection.settimeout(timeout)
        connection.connect((address, port))
        return connection.recv(1)[0]
    return None


def connections_per_second(address: str) -> float:
    start, count = time.monotonic(), 0
    while (seconds := time.monotonic() - start) < WINDOW_S:
        if greeting(address, sink.GREETING_PORTS[0], 5) is None:
            raise Failure(f"a connection to {address} failed")
        count += 1
    return count / seconds


def gigabits_per_second(address: str) -> float:
    block, sent = bytes(sink.BLOCK), 0
    with socket.create_connection((address, sink.BULK_PORT), 30) as connection:
        start = time.monotonic()
        while time.monotonic() - start < WINDOW_S:
            sent += connection.send(block)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)  # the sink closes once it has read all
        return sent * 8 / 1e9 / (time.monotonic() - start)


def compare(pod: str, cluster_ip: str) -> Figures:
    """Short turns, so that both ways meet the same load of the machine. The sink's ports are the Service's."""
    until(f"{cluster_ip} answers", lambda: greeting(cluster_ip, sink.GREETING_PORTS[0], 0.1) is not None, 1800, 0.2)
    ways = [("straight", pod), ("service", cluster_ip)]
    figures: Figures = {}
    for name, measure in (("connections", connections_per_second), ("gbits", gigabits_per_second)):
        samples: dict[str, list[float]] = {way: [] for way, _ in ways}
        for _ in range(PAIRS):
            ways.reverse()
            for way, address in ways:
                samples[way].append(measure(address))
        figures |= {f"{name}_{way}": statistics.median(values) for way, values in samples.items()}
    return figures
