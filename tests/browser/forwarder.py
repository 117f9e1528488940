"""A port forward whose connections belong to another user, like those of that user's `ssh -L`."""

import contextlib
import os
import select
import socket
import socketserver
import threading
from collections.abc import Iterator

from harness import address_of


@contextlib.contextmanager
def forwarded(address: str, uid: int) -> Iterator[str]:
    host, port = address.split(":")

    class Forward(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.socket() as onward, contextlib.suppress(ConnectionError):
                os.fchown(onward.fileno(), uid, uid)
                onward.connect((host, int(port)))
                other = {onward: self.request, self.request: onward}
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    class Server(socketserver.ThreadingTCPServer):
        # The page keeps its connections open, and loads its files all at once.
        daemon_threads, request_queue_size = True, 64

    with Server(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield address_of(server.socket)
        finally:
            server.shutdown()
