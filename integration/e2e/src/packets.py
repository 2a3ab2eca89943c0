"""Sends and answers packets in the network namespace where it runs. `packets.rs` describes the commands."""

import errno
import os
import select
import socket
import sys
import time

PROBE_SECONDS = 0.5
# Less than the second after which TCP repeats a SYN, which would hide its loss.
STREAM_SECONDS = 0.95


def start(target: str) -> socket.socket:
    protocol, ip, port = target.split(",")
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    attempt = socket.socket(family, socket.SOCK_DGRAM if protocol == "udp" else socket.SOCK_STREAM)
    attempt.setblocking(False)
    code = attempt.connect_ex((ip, int(port)))
    if code not in (0, errno.EINPROGRESS):
        sys.exit(f"{target}: {os.strerror(code)}")
    if protocol == "udp":
        attempt.send(b"?")
    return attempt


def answered(targets: list[str], seconds: float) -> list[bool]:
    """A security group drops in silence, so a refusal is neither verdict, and ends the program."""
    attempts = [start(target) for target in targets]
    waiting, deadline = set(attempts), time.monotonic() + seconds
    while waiting:
        udp = [attempt for attempt in waiting if attempt.type == socket.SOCK_DGRAM]
        tcp = [attempt for attempt in waiting if attempt.type == socket.SOCK_STREAM]
        replied, connected, _ = select.select(udp, tcp, [], max(0, deadline - time.monotonic()))
        if not replied and not connected:
            break
        waiting.difference_update(replied, connected)
    for target, attempt in zip(targets, attempts, strict=True):
        if code := attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            sys.exit(f"{target}: {os.strerror(code)}")
        attempt.close()
    return [attempt not in waiting for attempt in attempts]


def echo(port: int) -> None:
    server = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    server.bind(("::", port))
    while True:
        server.sendto(*server.recvfrom(64))


def stream(target: str) -> None:
    while True:
        print("made" if answered([target], STREAM_SECONDS)[0] else "lost", flush=True)
        time.sleep(0.03)


def talk(ip: str, port: int) -> None:
    """One connection to an echo server. TCP repeats what is lost, so only a lasting cut or a reset ends it."""
    with socket.create_connection((ip, port), timeout=15) as connection:
        while True:
            connection.sendall(b"?")
            if not connection.recv(1):
                sys.exit("the server has closed the connection")
            print("made", flush=True)
            time.sleep(0.2)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    if command == "echo":
        echo(int(arguments[0]))
    elif command == "talk":
        talk(arguments[0], int(arguments[1]))
    elif command == "stream":
        stream(arguments[0])
    else:
        print(*("open" if verdict else "closed" for verdict in answered(arguments, PROBE_SECONDS)))
