"""Servers and clients that say exactly what they saw. `world.rs` describes the commands."""

import socket
import socketserver
import struct
import sys
import threading
import time

PATIENCE = 0.9  # TCP repeats a SYN after a second, which would hide its loss


def serve(name, port):
    def answer(peer):
        return f"{name} {peer[0].removeprefix('::ffff:')}".encode()

    class Stream(socketserver.BaseRequestHandler):
        def handle(self):
            while self.request.recv(1):
                self.request.sendall(answer(self.client_address))

    class Streams(socketserver.ThreadingTCPServer):
        address_family, allow_reuse_address, daemon_threads, request_queue_size = socket.AF_INET6, True, True, 128

    threading.Thread(target=Streams(("::", int(port)), Stream).serve_forever, daemon=True).start()
    datagrams = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    datagrams.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
    datagrams.bind(("::", int(port)))
    print("listening", flush=True)
    while True:
        data, called, _, peer = datagrams.recvmsg(65535, 64)
        # From the address that was called, which a node has several of.
        source = [(level, kind, info[:16] + bytes(4)) for level, kind, info in called]
        datagrams.sendmsg([answer(peer).ljust(len(data))], source, 0, peer)


def connect(protocol, ip, port, source_port=0):
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    client = socket.socket(family, socket.SOCK_DGRAM if protocol == "udp" else socket.SOCK_STREAM)
    client.settimeout(PATIENCE)
    if int(source_port):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        client.bind(("", int(source_port)))
    client.connect((ip, int(port)))
    return client


def exchange(client, size=1):
    client.send(b"?" * size)
    reply = client.recv(65535)
    return reply.decode().strip() if len(reply) >= size else "cut short"


def outcome(work, *arguments):
    try:
        return work(*arguments)
    except TimeoutError:
        return "silence"
    except ConnectionRefusedError:
        return "refused"
    except OSError as error:
        return f"failed: {error}"


def ask(protocol, ip, port, times, size, source_port):
    def once():
        with connect(protocol, ip, port, source_port) as client:
            return exchange(client, int(size))

    for _ in range(int(times)):
        print(answer := outcome(once))
        if answer == "silence":
            break


def hold(protocol, ip, port):
    client = connect(protocol, ip, port)
    # TCP repeats what is lost, so only a lasting cut or a reset ends it.
    client.settimeout(15 if protocol == "tcp" else 0.2)
    while True:
        print(f"{time.time():.3f}", outcome(exchange, client), flush=True)
        time.sleep(0.05)


def share(protocol, source_port, *targets):
    clients = []
    for target in targets:
        clients.append(connect(protocol, *target.split(","), source_port))
        print(outcome(exchange, clients[-1]))
    # All at once, so that no reply can be told by its time.
    for client in clients:
        client.send(b"?")
    for client in clients:
        print(outcome(lambda each: each.recv(100).decode(), client))


def fetch_steadily(ip, port, rate):
    def fetch():
        with connect("tcp", ip, port) as client:
            client.settimeout(5)
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
            page = client.makefile("rb").read()
            return f"page {page.split()[-1].decode()}" if b" 200 " in page else f"failed: {page}"

    while True:
        threading.Thread(target=lambda: print(outcome(fetch) + "\n", end="", flush=True)).start()
        time.sleep(1 / int(rate))


def flood(ip, first_port, count):
    raw = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP)
    for n in range(int(count)):
        outcome(raw.sendto, struct.pack("!4H", 1024 + n % 62500, int(first_port) + n // 62500, 8, 0), (ip, 0))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
