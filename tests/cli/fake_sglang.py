"""Answers bench as SGLang would.

Under FAKE_IDLE the plugin's status says that nothing runs, and under FAKE_SLOW nothing fast.
"""

import http.server
import json
import os
import sys
import time
from pathlib import Path

from nsa_plugin.bench.launcher import FILLED

IS_PLUGIN = "nsa_plugin" in sys.argv


class Reply(http.server.BaseHTTPRequestHandler):
    def send(self, text):
        self.wfile.write(text.encode())

    def do_GET(self):
        memory = {"kvcache": 10, "startup_available": 2 + IS_PLUGIN, "token_capacity": 10**6}
        state = {"memory_usage": memory}
        if IS_PLUGIN:
            report = {"feature": "metadata", "active": "FAKE_IDLE" not in os.environ, "reason": "x"}
            fast = {"feature": "decode attention", "reason": "x"}
            fast["active"] = os.environ["NSA_PLUGIN_FAST"] != "0" and "FAKE_SLOW" not in os.environ
            state["nsa_plugin"] = {"features": [report, fast]}
        self.send("HTTP/1.0 200 OK\r\n\r\n" + json.dumps({"internal_states": [state]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send("HTTP/1.0 200 OK\r\n\r\n")
        if not body.get("stream"):
            return self.send("[]")
        for count in range(1, body["sampling_params"]["max_new_tokens"] + 1):
            time.sleep(0.001)
            for index in range(len(body["input_ids"])):
                reply = {"index": index, "meta_info": {"completion_tokens": count}}
                self.send(f"data: {json.dumps(reply)}\n\n")


record = {"pid": os.getpid(), "argv": sys.argv, "verify": os.environ.get("NSA_PLUGIN_VERIFY")}
with Path(os.environ["FAKE_RECORD"]).open("a") as file:
    print(json.dumps(record), file=file)
Path(os.environ["TMPDIR"], "left-by-sglang").touch()
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Reply)
print(FILLED, "fired up", "Uvicorn running", flush=True)
server.serve_forever()
