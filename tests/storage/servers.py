"""A file server and an S3 server on loopback, with faults on request."""

import contextlib
import hashlib
import re
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections.add(self)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self)

    def answer(self, status, body=b"", headers=(), sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body)
            self.wfile.write(body[:sent])

    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path))
        fault = server.fault(self.command, self.path)
        time.sleep(server.latency)
        address, _, query = self.path.partition("?")
        path = server.root / unquote(query[4:] if query.startswith("key=") else address).lstrip("/")
        self.close_connection = self.close_connection or fault in ("reset", "stall", "short", "short, with no length")
        if fault == "reset":
            return self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if fault == "stall":
            return server.stopping.wait(60)
        if isinstance(fault, tuple):
            return self.answer(*fault)
        if isinstance(fault, int) or not path.exists():
            return self.answer(fault or 404)
        if path.is_dir():
            links = (f'<a href="{quote(item.name)}{"/" * item.is_dir()}">.</a>' for item in path.iterdir())
            return self.answer(200, "".join(links).encode(), {"Content-Type": "text/html"})
        status = path.stat()
        headers = {"ETag": hashlib.md5(f"{status.st_mtime_ns}".encode()).hexdigest(), **server.headers}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if fault != "no ranges" else None
        start, last = (int(wanted[1]), int(wanted[2] or status.st_size)) if wanted else (0, status.st_size)
        if wanted and start >= status.st_size:
            return self.answer(416)
        if self.command == "HEAD":
            return self.answer(200, headers={**headers, "Content-Length": status.st_size})
        with open(path, "rb") as file:
            file.seek(start)
            body = file.read(last + 1 - start)
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{status.st_size}"
        if fault == "short, with no length":
            headers["Content-Length"] = None
        self.answer(206 if wanted else 200, body, headers, len(body) // 2 if str(fault)[:5] == "short" else None)

    do_HEAD = do_GET

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


class FileServer(ThreadingHTTPServer):
    """Serves the files of `root` by their path, or as `?key=PATH`. s3fs can read them too, but not list them.

    `fault(method, path)` gives None, a status, a tuple of status, body and headers, "reset", "stall", "no ranges",
    "short" or "short, with no length". `headers` are added to each file's, and None leaves one out.
    """

    request_queue_size = 256

    def __init__(self, root, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.latency, self.fault = Path(root), latency, lambda *_: None
        self.requests, self.sent, self.stopping = [], 0, threading.Event()
        self.headers, self.connections = {}, set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.s3_options = {"key": "dummy", "secret": "dummy-secret", "endpoint_url": self.url}

    def handle_error(self, *_):
        """A client that has given up."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def s3_server():
    """Gives `storage_options`, and a list: each status put in it is the answer to one later request."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto, faults = DomainDispatcherApplication(create_backend_app), []

    def app(request, respond):
        if not faults:
            return moto(request, respond)
        status = faults.pop()
        respond(f"{status} Fault", [("Content-Type", "application/xml")])
        if request["REQUEST_METHOD"] == "HEAD":  # A client that sees a body here may take it for a broken connection.
            return []
        return [f"<Error><Code>{'AccessDenied' if status == 403 else 'ServiceUnavailable'}</Code></Error>".encode()]

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield (
            {"key": "dummy", "secret": "dummy-secret", "endpoint_url": f"http://127.0.0.1:{server.server_port}"},
            faults,
        )
    finally:
        server.shutdown()
