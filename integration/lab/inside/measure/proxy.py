"""A proxy in front of Octavia that counts the calls in flight."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .cloud import CONTROL, OCTAVIA_PORT

ADDRESS = "192.168.77.11"  # node1


class CountingProxy(ThreadingHTTPServer):
    request_queue_size = 1024  # a full queue would hide calls

    def __init__(self) -> None:
        super().__init__((ADDRESS, 0), Forwarder)
        self.url = f"http://{ADDRESS}:{self.server_port}"
        self.lock = threading.Lock()
        self.in_flight = self.most_in_flight = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def count(self, change: int) -> None:
        with self.lock:
            self.in_flight += change
            self.most_in_flight = max(self.most_in_flight, self.in_flight)


class Forwarder(BaseHTTPRequestHandler):
    server: CountingProxy

    def forward(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        octavia = http.client.HTTPConnection(CONTROL, OCTAVIA_PORT)
        self.server.count(+1)
        try:
            # With the caller's Host header, so that the links in replies lead here too.
            octavia.request(self.command, self.path, body or None, dict(self.headers))
            reply = octavia.getresponse()
            content = reply.read()
        finally:
            self.server.count(-1)
            octavia.close()
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = forward
