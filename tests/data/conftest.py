import http.server
import threading
import types

import pytest


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files.get(self.path.removeprefix("/"))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if content is None or fault == "busy":
            self.send_error(503 if fault else 404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:-9] if fault == "cut short" else content)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server on loopback that has `files` under its `url`, after its `faults`. The cache is empty."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.os_cache", lambda project: tmp_path / "cache")
    monkeypatch.setattr("pooch.core.time", types.SimpleNamespace(sleep=lambda seconds: None))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.files, server.faults = f"http://127.0.0.1:{server.server_port}/", {}, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
