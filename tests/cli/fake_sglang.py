"""Answers bench as SGLang would, with bench's launcher inside it.

| Variable | Effect |
|---|---|
| FAKE_IDLE, FAKE_SLOW | The plugin's status says that nothing runs, or nothing fast |
| FAKE_CRASH | The fast server dies of a prompt of any of these lengths |
| FAKE_UNPADDED | The launcher's padding of heads has not reached the worker |
| FAKE_FORGETS | The prefix cache loses all prompts of this length or more |
| FAKE_WRONG | The fast server's "prefill" or "decode" is far from right |
"""

import gzip
import http.server
import json
import os
import sys
import time
from pathlib import Path

from nsa_plugin.bench import handshake

IS_PLUGIN = "nsa_plugin" in sys.argv or os.environ["NSA_PLUGIN_SELECT"] == "1"
IS_FAST = IS_PLUGIN and os.environ.get("NSA_PLUGIN_FAST") != "0"
IMITATED = os.environ[handshake.IMITATE_VARIABLE]
ACCEPTS = "--speculative-algorithm" in sys.argv and os.environ["SGLANG_SIMULATE_ACC_LEN"] == "-1"
ACCEPTANCE = (3 if IS_FAST else 2) if ACCEPTS else 1
WRONG = os.environ.get("FAKE_WRONG") if IS_FAST else None
PAGE = 256
RANKS = dict.fromkeys(("all_gathers", "all_gather_bytes", "all_to_alls", "all_to_all_bytes"), 0)
PROFILE, CACHE, EVENTS = {}, set(), []


def cached_tokens(prompt):
    """Look a prompt up and insert it. As under EAGLE, a page's key has the next token too."""
    keys = [tuple(prompt[: end + 1]) for end in range(PAGE, len(prompt), PAGE)]
    found = PAGE * sum(key in CACHE for key in keys if len(key) < len(prompt))
    if len(prompt) < int(os.environ.get("FAKE_FORGETS", 10**9)):
        CACHE.update(keys)
    return found


def launch(name, *durations):
    """Each kernel is followed by a gap of its own length. The plugin's take half as long."""
    number = len(EVENTS)
    for duration in durations:
        start = EVENTS[-1]["ts"] + 2 * EVENTS[-1]["dur"] if EVENTS else 0
        event = {"cat": "kernel", "name": name, "ts": start, "dur": duration / (1 + IS_PLUGIN)}
        EVENTS.append(event | {"args": {"correlation": number}})


def run_batches(request_id, requests, computed, rounds):
    """A prompt's token takes the GPU 10 µs, and a request's round 500. Rounds begin 7 ms apart."""
    for index in range(1 + rounds):
        launch("the scheduler's", 1000)
        launch(handshake.MARKER_KERNEL, 2)
        launch("the model's", *[requests * 250 if index else computed * 5] * 2)
        launch(handshake.MARKER_KERNEL, 2)
        if request_id.startswith((handshake.TIMED, handshake.TRACED)):
            batch = {"request_id": f"{request_id}_0", "requests": requests, "is_prefill": not index}
            batch |= {"began_ms": 7 * index, "host_ms": 40 - 10 * IS_FAST, "in_graph": IS_FAST}
            with Path(os.environ[handshake.BATCHES_VARIABLE]).open("a") as file:
                print(json.dumps(batch), file=file)


def logprobs(prompt, body):
    """Decode is 0.125 below prefill, and the fast server 0.25 below stock.

    The fast server's reply parts from stock's at the 11th token, or at once if it is wrong.
    """
    lower = IS_FAST / 4 + (WRONG == "prefill")
    given = [[-1 - lower, token] for token in prompt[body["logprob_start_len"] :]]
    given[0][0] = None
    count, parting = body["sampling_params"][0]["max_new_tokens"], 1 if WRONG == "decode" else 10
    decoded = -1.125 - lower - (WRONG == "decode")
    reply = [[decoded, int(IS_FAST and i >= parting)] for i in range(count)]
    return {"input_token_logprobs": given, "output_token_logprobs": reply}


def answer(prompt, body):
    if IS_FAST and str(len(prompt)) in os.environ.get("FAKE_CRASH", "").split():
        os._exit(1)
    if IMITATED:
        RANKS["all_gathers"] += 10
        RANKS["all_gather_bytes"] += 10 * 64 * 2**20
        RANKS["all_to_alls"] += 20
        RANKS["all_to_all_bytes"] += 20 * 128 * 2**20
    facts = {"cached_tokens": cached_tokens(prompt)}
    folder = Path(os.environ["FAKE_RECORD"]).parent
    with (folder / "prompts").open("a") as prompts, (folder / "requests").open("a") as requests:
        print(json.dumps(prompt), file=prompts)
        print(json.dumps([body["rid"] or "", len(prompt) - facts["cached_tokens"]]), file=requests)
    return {"meta_info": facts | (logprobs(prompt, body) if body.get("return_logprob") else {})}


class Reply(http.server.BaseHTTPRequestHandler):
    def send(self, text):
        self.wfile.write(text.encode())

    def do_GET(self):
        if self.path.startswith("/flush_cache"):
            CACHE.clear()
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
        body = {"rid": None} | json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/generate":
            return self.generate(body)
        if self.path == "/start_profile":
            EVENTS.clear()
            PROFILE.update(body)
        else:
            text = json.dumps({"traceEvents": EVENTS[::-1]})
            Path(PROFILE["output_dir"], "0.gz").write_bytes(gzip.compress(text.encode()))
        self.send("HTTP/1.0 200 OK\r\n\r\n")

    def generate(self, body):
        prompts, sampling = body["input_ids"], body["sampling_params"]
        tokens = (sampling if body.get("stream") else sampling[0])["max_new_tokens"]
        replies = [answer(prompt, body) for prompt in prompts]
        computed = sum(map(len, prompts)) - sum(r["meta_info"]["cached_tokens"] for r in replies)
        progress = [*range(1, tokens, ACCEPTANCE), tokens]
        # Like the overlap scheduler, this runs a round too many.
        run_batches(body["rid"] or "", len(prompts), computed, len(progress))
        self.send("HTTP/1.0 200 OK\r\n\r\n")
        if not body.get("stream"):
            return self.send(json.dumps(replies))
        for count in progress:
            time.sleep(0.001)
            facts = {"completion_tokens": count}
            if ACCEPTS and count == tokens:
                facts["spec_verify_ct"] = len(progress) - 1
            for index in range(len(prompts)):
                self.send(f"data: {json.dumps({'index': index, 'meta_info': facts})}\n\n")


model = Path(sys.argv[sys.argv.index("--model-path") + 1])
record = {
    "pid": os.getpid(),
    "argv": sys.argv,
    "config": json.loads((model / "config.json").read_text()),
    "verify": os.environ.get("NSA_PLUGIN_VERIFY"),
    "fast": os.environ.get("NSA_PLUGIN_FAST"),
    "fp4": os.environ.get("SGLANG_DSV4_FP4_EXPERTS"),
    "imitated": IMITATED,
    "pad": os.environ[handshake.PAD_VARIABLE],
}
if gate := os.environ[handshake.GATE_VARIABLE]:
    handshake.wait_for_gate(Path(gate))
with Path(os.environ["FAKE_RECORD"]).open("a") as file:
    print(json.dumps(record), file=file)
Path(os.environ["TMPDIR"], "left-by-sglang").touch()
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Reply)
if record["pad"] and "FAKE_UNPADDED" not in os.environ:
    print(handshake.PADDED, 64)
print(handshake.FILLED, "fired up", "Uvicorn running", flush=True)
server.serve_forever()
