"""A Hugging Face Hub on loopback, for the real client. As on the real one, large files come from a second server."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


def is_large(name):
    return name.endswith((".gguf", ".safetensors"))


class MockHub:
    """One repository under any name. A call is "listing" or a file's name."""

    def __init__(self, folder):
        self.folder = folder  # the client's cache
        self.commit = "c0ffee00" * 5
        self.files = {}
        self.checksums = {}  # by name, in place of the true one
        self.refusals = {}  # by call: an iterator of (status, headers), which are answered first
        self.mirror = False  # whether the listing has only names
        self.ranges = True
        self.most_bytes = None  # of one response, after which the connection is cut
        self.tamper = lambda name, span, data: data  # it may also wait, or return less to cut the connection
        self.calls = []
        self.sent = []  # (name, range)
        self.tokens = {"hub": set(), "cdn": set()}
        self.urls = {}

    @contextmanager
    def serving(self):
        with self._server("hub"), self._server("cdn"):
            yield self

    @contextmanager
    def _server(self, role):
        with ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False) as server:
            server.hub, server.role, server.request_queue_size = self, role, 64
            server.server_bind()
            server.server_activate()
            self.urls[role] = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.002,)).start()
            try:
                yield
            finally:
                server.shutdown()

    def checksum(self, name):
        if name in self.checksums:
            return self.checksums[name]
        data = self.files[name]
        return (hashlib.sha256(data) if is_large(name) else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()

    def listed(self, name):
        if self.mirror:
            return {"rfilename": name}
        size, checksum = len(self.files[name]), self.checksum(name)
        if not is_large(name):
            return {"rfilename": name, "size": size, "blobId": checksum}
        lfs = {"size": size, "sha256": checksum, "pointerSize": 134}
        return {"rfilename": name, "size": size, "blobId": "0" * 40, "lfs": lfs}

    def sent_bytes(self, name=None):
        return sum(len(span) for file, span in self.sent if name in (None, file))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, role, path = self.server.hub, self.server.role, unquote(self.path)
        hub.tokens[role].add(self.headers["Authorization"])
        if role == "cdn":
            return self.send_file(path[1:].partition("?")[0])
        if not path.startswith("/api/models/") and "/resolve/" not in path:
            return self.answer(404)
        hub.calls.append(call := "listing" if path.startswith("/api/") else path.split("/", 5)[5])
        if refusal := next(hub.refusals.get(call, iter(())), None):
            return self.answer(*refusal)
        if call == "listing":
            listing = {"id": "owner/repo", "sha": hub.commit, "siblings": [*map(hub.listed, hub.files)]}
            return self.answer(200, body=json.dumps(listing).encode())
        if not is_large(call):
            return self.send_file(call)
        linked = {"X-Linked-Etag": hub.checksum(call), "X-Linked-Size": len(hub.files[call])}
        return self.answer(302, linked | {"Location": f"{hub.urls['cdn']}/{call}?signature=secret"})

    do_HEAD = do_GET

    def send_file(self, name):
        hub = self.server.hub
        data, status, headers = hub.files[name], 200, {"ETag": f'"{hub.checksum(name)}"'}
        span = range(len(data))
        if hub.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            span, status = span[int(asked[1]) : int(asked[2]) + 1], 206
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{len(data)}"
        body = b""
        if self.command == "GET":
            body = hub.tamper(name, span, data[span.start : span.stop])[: hub.most_bytes]
            hub.sent.append((name, span[: len(body)]))
        self.answer(status, headers | {"Content-Length": len(span)}, body)

    def answer(self, status, headers=None, body=b""):
        with suppress(ConnectionError):
            self.send_response(status)
            usual = {"X-Repo-Commit": self.server.hub.commit, "Content-Length": len(body)}
            for name, value in (usual | (headers or {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
