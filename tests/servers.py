"""Servers on loopback: S3, and HTTP that counts what it sends and misbehaves on request."""

import functools
import os
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import boto3
import s3fs
from moto.server import ThreadedMotoServer

from ranks import free_port


class _Handler(SimpleHTTPRequestHandler):
    def translate_path(self, path):
        return super().translate_path(self.server.routes.get(path, path))

    def send_header(self, keyword, value):
        if keyword != "Content-Length" or self.server.gives_sizes:
            super().send_header(keyword, value)

    def do_HEAD(self):
        self.server.heads.append(self.path)
        self.server.answering.wait()
        super().do_HEAD()

    def do_GET(self):
        server, is_tar = self.server, ".tar" in self.path
        server.requests.append(self.path)
        fault = server.faults.pop(0) if is_tar and server.faults else None
        if fault == "503":
            return self.send_error(503)
        if fault and fault.startswith("wait "):
            self.send_response(429)
            self.send_header("Retry-After", fault.removeprefix("wait "))
            return self.end_headers()
        if (file := self.send_head()) is None:
            return None
        with file:
            body = file.read()
        with server.counting:
            server.sent += len(body) if is_tar else 0
        self.wfile.write(body[:1024] if fault else body)  # a tar's second header starts there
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
        server.heads, server.routes = [], {}
        server.closing, server.counting = threading.Event(), threading.Lock()
        server.gives_sizes = True
        server.answering = threading.Event()
        server.answering.set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.answering.set()
            server.shutdown()


@contextmanager
def bucket(folder, monkeypatch, public=False):
    """Serves the folder as s3://data. A public one comes without credentials."""
    port = free_port()
    moto = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    moto.start()
    try:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        settings = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "DEFAULT_REGION": "us-east-1"}
        settings |= {"EC2_METADATA_DISABLED": "true"}  # so that only this server is ever asked
        settings |= dict.fromkeys(["SHARED_CREDENTIALS_FILE", "CONFIG_FILE"], os.devnull)
        if not public:
            settings |= {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy"}
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()
        client = boto3.Session("dummy", "dummy").client("s3")
        acl = {"ACL": "public-read" if public else "private"}
        client.create_bucket(Bucket="data", **acl)
        files = [(path, str(path.relative_to(folder))) for path in folder.rglob("*.*")]
        for path, key in files:
            client.put_object(Bucket="data", Key=key, Body=path.read_bytes(), **acl)
        yield
        for _, key in files:  # moto's buckets outlive its server
            client.delete_object(Bucket="data", Key=key)
    finally:
        moto.stop()
