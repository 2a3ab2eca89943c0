"""Time, processes and load."""

import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

Figures = dict[str, float]

TICKS_PER_SECOND = 100  # USER_HZ


class Failure(Exception):
    """A scenario cannot give its figures."""


def until(what: str, condition: Callable[[], object], limit: float = 300, pause: float = 0.02) -> None:
    deadline = time.monotonic() + limit
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"waited {limit} s in vain until {what}")
        time.sleep(pause)


def run(*command: str) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"{' '.join(command)} failed: {done.stderr.strip()}")
    return done.stdout


def on_control(*command: str) -> str:
    return run("nsenter", "--target", "1", "--net", "--mount", "--uts", *command)


def cpu_seconds() -> float:
    """The processor time that the whole machine has used, in the lab and outside it."""
    user, nice, system, _idle, _iowait, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / TICKS_PER_SECOND


def cpu_seconds_of(program: str) -> float:
    """That of the lab's running processes of this name."""
    ticks = 0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            name, _, fields = (process / "stat").read_text().partition("(")[2].rpartition(")")
        except OSError:
            continue  # it has ended
        if name == program:
            ticks += sum(map(int, fields.split()[11:13]))
    return ticks / TICKS_PER_SECOND


def busy_cores(window: float) -> float:
    before = cpu_seconds()
    time.sleep(window)
    return (cpu_seconds() - before) / window


def timed(label: str, action: Callable[[], object]) -> Figures:
    start, cpu = time.time(), cpu_seconds()
    action()
    return {f"{label}_s": time.time() - start, f"{label}_cpu_s": cpu_seconds() - cpu}


def kuryr_memory_mib() -> float:
    """Proportional memory of every process in the lab whose program has 'kuryr' or 'privsep' in its name."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if re.search("kuryr|privsep", (process / "comm").read_text()):
                total += sum(map(int, re.findall(r"^Pss: +(\d+)", (process / "smaps_rollup").read_text(), re.M)))
        except OSError:
            continue  # it has ended
    return total / 1024
