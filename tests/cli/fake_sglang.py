"""Answers bench as SGLang would.

Under FAKE_IDLE the plugin's status says that nothing runs, and under FAKE_SLOW nothing fast.
Under FAKE_CRASH the fast server dies of a prompt of that length.
Under FAKE_UNPADDED the launcher's padding of heads has not reached the worker.
"""

import gzip
import http.server
import json
import os
import sys
import time
from pathlib import Path

from nsa_plugin.bench.handshake import (
    FILLED,
    FP4_VARIABLE,
    GATE_VARIABLE,
    PAD_VARIABLE,
    PADDED,
    wait_for_gate,
)

IS_PLUGIN = "nsa_plugin" in sys.argv
IS_FAST = IS_PLUGIN and os.environ["NSA_PLUGIN_FAST"] != "0"
IMITATED = os.environ.get("NSA_PLUGIN_IMITATE_RANKS")
RANKS = dict.fromkeys(("all_gathers", "all_gather_bytes", "all_to_alls", "all_to_all_bytes"), 0)
PROFILE = {}


def trace(prompts, new_tokens):
    """A prompt's token takes 10 µs and a request's round 500. The plugin takes half of both."""
    prefill, kernel = sum(map(len, prompts)) * 10, len(prompts) * 250
    work = [(0, prefill), *((launch, kernel) for launch in range(1, new_tokens + 1) for _ in "ab")]
    return [
        {"cat": "kernel", "ts": i * 1e7, "dur": us / (1 + IS_PLUGIN), "args": {"correlation": n}}
        for i, (n, us) in enumerate(work)
    ]


def answer(prompt, body):
    """The fast server's log-probabilities are 0.25 lower, and its reply parts at the 11th token."""
    if IS_FAST and str(len(prompt)) == os.environ.get("FAKE_CRASH"):
        os._exit(1)
    if IMITATED:
        RANKS["all_gathers"] += 10
        RANKS["all_gather_bytes"] += 10 * 64 * 2**20
        RANKS["all_to_alls"] += 20
        RANKS["all_to_all_bytes"] += 20 * 128 * 2**20
    with Path(os.environ["FAKE_RECORD"]).with_name("prompts").open("a") as file:
        print(json.dumps(prompt), file=file)
    if not body.get("return_logprob"):
        return {}
    given = [[-token - IS_FAST / 4, token] for token in prompt[body["logprob_start_len"] :]]
    given[0][0] = None
    count = body["sampling_params"][0]["max_new_tokens"]
    reply = [[-1 - IS_FAST / 2, int(IS_FAST and i >= 10)] for i in range(count)]
    return {"meta_info": {"input_token_logprobs": given, "output_token_logprobs": reply}}


class Reply(http.server.BaseHTTPRequestHandler):
    def send(self, text):
        self.wfile.write(text.encode())

    def do_GET(self):
        memory = {"kvcache": 10, "startup_available": 2 + IS_PLUGIN, "token_capacity": 10**6}
        state = {"memory_usage": memory, "chunked_prefill_size": 8192}
        if IS_PLUGIN:
            report = {"feature": "metadata", "active": "FAKE_IDLE" not in os.environ, "reason": "x"}
            fast = {"feature": "decode attention", "reason": "x"}
            fast["active"] = IS_FAST and "FAKE_SLOW" not in os.environ
            state["nsa_plugin"] = {
                "features": [report, fast],
                "fast": fast["active"],
                "ranks": RANKS,
            }
        self.send("HTTP/1.0 200 OK\r\n\r\n" + json.dumps({"internal_states": [state]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send("HTTP/1.0 200 OK\r\n\r\n")
        if self.path == "/start_profile":
            return PROFILE.update(body)
        if self.path == "/stop_profile":
            text = json.dumps({"traceEvents": trace(*PROFILE["batch"])})
            return Path(PROFILE["output_dir"], "0.gz").write_bytes(gzip.compress(text.encode()))
        if not body.get("stream"):
            PROFILE["batch"] = body["input_ids"], body["sampling_params"][0]["max_new_tokens"]
            return self.send(json.dumps([answer(prompt, body) for prompt in body["input_ids"]]))
        for count in range(1, body["sampling_params"]["max_new_tokens"] + 1):
            time.sleep(0.001)
            for index in range(len(body["input_ids"])):
                reply = {"index": index, "meta_info": {"completion_tokens": count}}
                self.send(f"data: {json.dumps(reply)}\n\n")


record = {"pid": os.getpid(), "argv": sys.argv, "verify": os.environ.get("NSA_PLUGIN_VERIFY")}
record |= {"imitated": IMITATED, "pad": os.environ[PAD_VARIABLE], "fp4": os.environ[FP4_VARIABLE]}
record["config"] = json.loads(
    Path(sys.argv[sys.argv.index("--model-path") + 1], "config.json").read_text()
)
if gate := os.environ[GATE_VARIABLE]:
    wait_for_gate(Path(gate))
with Path(os.environ["FAKE_RECORD"]).open("a") as file:
    print(json.dumps(record), file=file)
Path(os.environ["TMPDIR"], "left-by-sglang").touch()
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Reply)
if record["pad"] and "FAKE_UNPADDED" not in os.environ:
    print(PADDED, 64)
print(FILLED, "fired up", "Uvicorn running", flush=True)
server.serve_forever()
