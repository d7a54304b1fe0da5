"""An HTTP server on loopback that counts what it sends, and misbehaves on request."""

import functools
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        server, is_tar = self.server, ".tar" in self.path
        server.requests.append(self.path)
        fault = server.faults.pop(0) if is_tar and server.faults else None
        if fault == "503":
            return self.send_error(503)
        if (file := self.send_head()) is None:
            return None
        with file:
            body = file.read()
        self.wfile.write(body[:1024] if fault else body)  # a tar's second header starts there
        server.sent += len(body) if is_tar else 0
        if fault == "stall":
            server.closing.wait(30)

    def log_message(self, *_):
        pass


@contextmanager
def serve(folder):
    handler = functools.partial(_Handler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.faults, server.requests, server.sent = [], [], 0
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
