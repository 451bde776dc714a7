import socket

import pytest

from nsa_plugin.testing.server import Server

FAKE_SERVER = """
import http.server, sys, time
class Reply(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nserved")
print("fired up", flush=True)
time.sleep(1)
port = int(sys.argv[sys.argv.index("--port") + 1])
server = http.server.HTTPServer(("127.0.0.1", port), Reply)
print("Uvicorn running", flush=True)
server.serve_forever()
"""


def test_a_starting_server_holds_its_port_and_is_ready_once_it_listens(tmp_path):
    with Server(tmp_path, tmp_path / "log", "", launcher=("-c", FAKE_SERVER)) as server:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", server.port))
        assert server.request("/") == "served"
