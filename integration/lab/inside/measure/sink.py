"""A backend that costs as little as it can. It runs as a program, in a pod's network."""

import contextlib
import socket
import threading

GREETING_PORTS = (9101, 9102)
BULK_PORT = 9103
BLOCK = 1 << 20


def greet(server: socket.socket, number: int) -> None:
    """Tells each client which of the ports it has reached."""
    while True:
        with contextlib.suppress(OSError), server.accept()[0] as connection:
            connection.send(bytes([number]))
            connection.recv(1)  # the client resets, so that neither end is left in TIME_WAIT


def swallow(server: socket.socket) -> None:
    buffer = bytearray(BLOCK)
    while True:
        with contextlib.suppress(OSError), server.accept()[0] as connection:
            while connection.recv_into(buffer):
                pass


def main() -> None:
    for number, port in enumerate(GREETING_PORTS):
        threading.Thread(target=greet, args=(socket.create_server(("", port)), number), daemon=True).start()
    server = socket.create_server(("", BULK_PORT))
    print("ready", flush=True)
    swallow(server)


if __name__ == "__main__":
    main()
