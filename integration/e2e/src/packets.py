"""Sends and answers packets in the network namespace where it runs. `packets.rs` describes the commands."""

import errno
import itertools
import os
import random
import select
import socket
import struct
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime

PROBE_SECONDS = 0.5
STREAM_SECONDS = 4
# Just under the second after which TCP repeats a SYN.
REPEAT_MICROSECONDS = 950_000
INIT, INIT_ACK = 1, 2
# Below those that Linux hands out. A server that has closed a connection remembers its port for 60 seconds, and the
# userspace datapath for 30. In between, every other SYN from that port is lost if it comes by another of the server's
# addresses, with or without Kuryr.
STREAM_PORTS = range(20_000, 30_000)


def sctp_packet(source: int, destination: int, chunk: int) -> bytes:
    """Made by hand, since the kernel may have no SCTP. Connection tracking checks the CRC32c."""
    head = struct.pack("!HHI", source, destination, chunk - INIT)
    body = struct.pack("!BBHIIHHI", chunk, 0, 20, 1, 1500, 1, 1, 1)
    crc = 0xFFFFFFFF
    for byte in head + bytes(4) + body:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return head + struct.pack("<I", crc ^ 0xFFFFFFFF) + body


class Sctp(socket.socket):
    own_port = 0

    def __init__(self) -> None:
        super().__init__(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_SCTP)

    def receive(self) -> tuple[str, int, int, int]:
        """Any SCTP packet: its sender, its ports and its first chunk's type."""
        packet, (sender, _) = self.recvfrom(256)
        source, destination, chunk = struct.unpack_from("!HH8xB", packet, 20)
        return sender, source, destination, chunk


def answer_sctp() -> None:
    server = Sctp()
    while True:
        sender, source, destination, chunk = server.receive()
        if chunk == INIT:
            server.sendto(sctp_packet(destination, source, INIT_ACK), (sender, 0))


def bind(attempt: socket.socket, ports: Iterator[int]) -> None:
    for port in itertools.islice(ports, len(STREAM_PORTS)):
        try:
            return attempt.bind(("", port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    sys.exit("no source port is free")


def start(target: str, own_ports: Iterator[int] | None = None) -> socket.socket:
    protocol, ip, port = target.split(",")
    if protocol == "sctp":
        raw = Sctp()
        raw.own_port = random.randrange(10_000, 60_000)
        raw.sendto(sctp_packet(raw.own_port, int(port), INIT), (ip, 0))
        return raw
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    attempt = socket.socket(family, socket.SOCK_DGRAM if protocol == "udp" else socket.SOCK_STREAM)
    attempt.setblocking(False)
    if own_ports:
        bind(attempt, own_ports)
    code = attempt.connect_ex((ip, int(port)))
    if code not in (0, errno.EINPROGRESS):
        sys.exit(f"{target}: {os.strerror(code)}")
    if protocol == "udp":
        attempt.send(b"?")
    return attempt


def exit_if_refused(target: str, attempt: socket.socket) -> None:
    if code := attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        sys.exit(f"{target}: {os.strerror(code)}")


def answered(targets: list[str], seconds: float) -> list[bool]:
    """A security group drops in silence, so a refusal is neither verdict, and ends the program."""
    attempts = [start(target) for target in targets]
    waiting, deadline = set(attempts), time.monotonic() + seconds
    while waiting:
        udp = [attempt for attempt in waiting if attempt.type != socket.SOCK_STREAM]
        tcp = [attempt for attempt in waiting if attempt.type == socket.SOCK_STREAM]
        replied, connected, _ = select.select(udp, tcp, [], max(0, deadline - time.monotonic()))
        if not replied and not connected:
            break
        replied = [it for it in replied if not isinstance(it, Sctp) or it.receive()[2:] == (it.own_port, INIT_ACK)]
        waiting.difference_update(replied, connected)
    for target, attempt in zip(targets, attempts, strict=True):
        exit_if_refused(target, attempt)
        attempt.close()
    return [attempt not in waiting for attempt in attempts]


def echo(port: int) -> None:
    server = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    server.bind(("::", port))
    while True:
        server.sendto(*server.recvfrom(64))


def first_packet_is_answered(target: str, ports: Iterator[int]) -> bool:
    """A busy machine can hold a SYN up until TCP repeats it. The round trip shows which of them was answered."""
    with start(target, ports) as attempt:
        is_connected = select.select([], [attempt], [], STREAM_SECONDS)[1]
        exit_if_refused(target, attempt)
        round_trip, repeats = struct.unpack("68xI28xI", attempt.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 104))
        return bool(is_connected and (repeats == 0 or round_trip > REPEAT_MICROSECONDS))


def stream(target: str) -> None:
    ports = itertools.cycle(random.sample(STREAM_PORTS, len(STREAM_PORTS)))
    while True:
        began = datetime.now(UTC)
        print("made" if first_packet_is_answered(target, ports) else f"lost {target} at {began:%T.%f}", flush=True)
        time.sleep(0.03)


def knock(target: str) -> None:
    """Each try lasts as long as a probe, and they overlap, so that an opening of a tenth of a second shows."""
    attempts: list[socket.socket] = []
    while True:
        attempts.append(start(target))
        time.sleep(PROBE_SECONDS / 5)
        if len(attempts) == 5:
            with attempts.pop(0) as attempt:
                print("made" if select.select([], [attempt], [], 0)[1] else "lost", flush=True)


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
    elif command == "sctp":
        answer_sctp()
    elif command == "talk":
        talk(arguments[0], int(arguments[1]))
    elif command == "knock":
        knock(arguments[0])
    elif command == "stream":
        stream(arguments[0])
    else:
        print(*("open" if verdict else "closed" for verdict in answered(arguments, PROBE_SECONDS)))
