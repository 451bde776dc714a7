"""The manual's tables of kernels. Each function picks some rows of results.json."""

from benchmarks.tables import TIMES, markdown, ratio
from nsa_plugin.bench.loads import Load
from nsa_plugin.serving.dsa.costs import MIN_ROUTER_ROWS
from nsa_plugin.serving.v4.costs import union_wins

_KV = {"bf16": "bf16 KV", "fp8": "FP8 KV"}
_ROUNDS_MORE = "flashmla_sparse_q8"


def _one(rows, /, **wanted):
    return next(row for row in rows if wanted.items() <= row.items())


def _cell(stock, ours, scale=1, style=",.1f"):
    return f"{stock / scale:{style}}→{ours / scale:{style}} ({ratio(stock, ours)})"


def _pair(row, suffix="us", stock="stock"):
    return _cell(row[f"{stock}_{suffix}"], row[f"plugin_{suffix}"])


def _length(tokens):
    return Load(1, tokens).length()


def _models(attention, phase):
    """Yield a label and the rows of each shape of a rank."""
    for name, heads in (("V3.2", 16), ("GLM", 8)):
        for kv, label in _KV.items():
            rows = [row for row in attention[phase] if (row["heads"], row["kv"]) == (heads, kv)]
            yield f"{name}, {label}", rows
    yield "GLM-5.3-Flash", attention["glm_flash"][phase]


def decode(results):
    table = []
    for label, rows in _models(results["attention"], "decode"):
        many = 256 if label.startswith("V3.2") else 192
        chosen = [_one(rows, rows=count) for count in (1, 48, many)]
        table.append([label, *(_cell(r["us"][r["default"]], r["us"]["plugin"]) for r in chosen)])
    return markdown(table, ["Decode, µs", "1 row", "48 rows", "256 rows (GLM: 192)"])


def prefill(results):
    table = []
    for label, rows in _models(results["attention"], "prefill"):
        cells = []
        for total in (8192, 131072):
            times = dict(_one(rows, total=total)["us"])
            ours = min(times.pop(name) for name in ("masked", "gathered", "gathered_ascending"))
            rounding_more = times.pop(_ROUNDS_MORE, None)
            cells.append(_cell(min(times.values()), ours, 1000, ".2f"))
        table.append([label, *cells, f"{rounding_more / 1000:.2f}" if rounding_more else ""])
    return markdown(table, ["Prefill of 8K, ms", "Of 8K", "Of 128K", f"`{_ROUNDS_MORE}`, of 128K"])


def invariant(results):
    measured, table = results["invariant"], []
    for kv, label in _KV.items():
        for heads, ours in ((16, "invariant"), (64, "parts")):
            rows = [_one(measured["decode"], kv=kv, heads=heads, rows=n) for n in (1, 32, 256)]
            rows.append(_one(measured["prefill"], kv=kv, heads=heads))
            cells = (_cell(r["us"][r["default"]], r["us"][ours], style=",.0f") for r in rows)
            table.append([f"{heads} heads, {label}", *cells])
    return markdown(table, ["µs", "1 row", "32 rows", "256 rows", "Prefill, 8K of 32K"])


def invariant_ops(results):
    table, previous = [], None
    for row in results["invariant_ops"]:
        times, label, previous = row["us"], "" if row["op"] == previous else row["op"], row["op"]
        rivals = ("default", "invariant", "plugin")
        cells = [f"{times[name]:,.1f}" if name in times else "" for name in rivals]
        label = label[:1].upper() + label[1:]
        table.append([label, f"{row['rows']:,}", *cells, ratio(times["default"], times["plugin"])])
    headings = ["SGLang's default", "Its invariant op", "Ours", "Gain over the default"]
    return markdown(table, ["µs", "Rows", *headings])


def window(results):
    rows, table = results["window"], []
    for layer in ("ratio 128, 8K", "ratio 4, k 512", "ratio 4, k 1024"):
        for count in (4, 128):
            times = [_one(rows["decode"], layer=layer, rows=count, heads=h)["us"] for h in (16, 8)]
            table.append(
                [f"{count} rows, {layer}", *(_cell(t["stock"], t["plugin"]) for t in times)]
            )
    chunks = [
        (128, None, 8192),
        (128, None, 2**17),
        (4, 512, 8192),
        (4, 512, 2**17),
        (4, 1024, 8192),
    ]
    for compression, k, context in chunks:
        cells = []
        for heads in (16, 8):
            times = _one(rows["prefill"], ratio=compression, k=k, context=context, heads=heads)[
                "us"
            ]
            op = "bands" if not k or union_wins(heads, context // compression, k) else "gathered"
            cells.append(_cell(times["stock"], times[op], style=",.0f"))
        layer = f"ratio {compression}, k {k}" if k else f"ratio {compression}"
        table.append([f"8K of {_length(context)}, {layer}", *cells])
    return markdown(table, ["µs", "16 heads", "8 heads"])


def _pace(microseconds, pairs):
    return f"{microseconds * 1000 / pairs:.4f}"


def fp4_decode(results):
    measured, table = results["fp4_scores"], []
    for kind, note in (("decode", ""), ("candidates", ", candidates")):
        for row in measured[kind]:
            requests, rows, keys = row["requests"], row["request_rows"], row["keys"]
            stock = [row[name] for name in ("stock_us", "grouped_us") if name in row]
            ours, scored = row["plugin_us"], min(keys, 2048 * 8) if note else keys
            times = [f"{time:,.1f}" for time in stock] + [""] * (2 - len(stock))
            load = [f"{requests}{TIMES}{_length(keys)}{note}", str(rows)]
            pace = _pace(ours, requests * rows * scored)
            table.append([*load, *times, f"{ours:,.1f}", ratio(min(stock), ours), pace])
    times = ["Stock, µs", "Grouped, µs", "Ours, µs"]
    return markdown(table, ["Requests and keys", "Rows each", *times, "Gain", "Our ns a score"])


def fp4_prefill(results):
    table = [
        [
            f"{row['rows']:,} rows of {_length(row['keys'])}",
            _cell(row["deep_gemm_us"], row["plugin_us"], style=",.0f"),
            _pace(row["plugin_us"], row["pairs"]),
            f"{row['candidates_us']:,.0f}",
        ]
        for row in results["fp4_scores"]["prefill"]
    ]
    return markdown(table, ["Prefill", "All keys, µs", "Our ns a score", "Our candidates, µs"])


_BLOCK_SPARSE = {"minimax": "MiniMax-M3", "qwen": "Qwen"}


def block_sparse_prefill(results):
    table = {}
    for row in results["block_sparse_attention"]["prefill"]:
        chunk = f"{row['request_rows']:,} rows of {_length(row['length'])}"
        label = f"{_BLOCK_SPARSE[row['model']]}, {_KV[row['kv']]}, {chunk}"
        cell = _cell(row["stock_us"], row["plugin_us"], style=",.0f")
        table.setdefault(label, [label]).append(cell)
    return markdown(list(table.values()), ["Prefill, µs", "Near", "Loose", "Random"])


def block_sparse_decode(results):
    table, columns = {}, {}
    for row in results["block_sparse_attention"]["decode"]:
        label = f"{row['requests']}{TIMES}{_length(row['length'])}"
        if row["request_rows"] > 1:
            label += f", {row['request_rows']} rows each, {row['selection']}"
        table.setdefault(label, [label]).append(_pair(row))
        columns[f"{_BLOCK_SPARSE[row['model']]}, {_KV[row['kv']]}"] = None
    return markdown(list(table.values()), ["Decode, µs", *columns])


def _block_selection(results, phase, label, style):
    models, table = results["block_selection"], {}
    for measured in models.values():
        for row in measured[phase]:
            cell = _cell(row["stock_us"], row["plugin_us"], style=style)
            table.setdefault(label(row), [label(row)]).append(cell)
    return markdown(list(table.values()), [f"{phase.capitalize()}, µs", *models])


def block_selection_prefill(results):
    def label(row):
        return f"{row['request_rows']:,} rows of {_length(row['tokens'])}"

    return _block_selection(results, "prefill", label, ",.0f")


def block_selection_decode(results):
    def label(row):
        drafts = f", {row['request_rows']} rows each" if row["request_rows"] > 1 else ""
        return f"{row['requests']}{TIMES}{_length(row['tokens'])}{drafts}"

    return _block_selection(results, "decode", label, ",.1f")


def router(results):
    table = [
        [f"{row['rows']:,}", _pair(row), _pair(row, stock="tf32")]
        for row in results["router"]
        if row["rows"] >= MIN_ROUTER_ROWS
    ]
    return markdown(table, ["Rows", "Beside SGLang's default, µs", "Beside TF32, µs"])


def others(results):
    topk, indexer, gather = (results[name] for name in ("topk", "indexer", "gather"))
    compress, softmax = results["compress"]["shapes"], results["softmax"]
    table = [
        *(
            (f"Top-k, verify of {n}{TIMES}{_length(t)}", _one(topk["decode"], requests=n, length=t))
            for n, t in ((1, 8192), (1, 131072), (32, 32768))
        ),
        *((f"Top-k, prefill of {_length(r['total'])}", r) for r in topk["prefill"]),
        *(
            (f"V4's top-k, {rows:,} rows of {_length(n)} keys", _one(topk["v4"], rows=rows, keys=n))
            for rows, n in ((4, 2048), (2048, 8192), (2048, 32768))
        ),
        ("V3.2's indexer before its scores, 4 rows", _one(indexer["front"], rows=4)),
        *(
            (
                f"Scores in pairs, {n}{TIMES}{_length(t)}",
                _one(indexer["scores"], heads=64, requests=n, length=t),
            )
            for n, t in ((1, 8192), (8, 131072))
        ),
        *(
            (f"Compressor, ratio {r}, {shape}", _one(compress, ratio=r, head=512, shape=shape))
            for r, shape in ((4, "decode, batch 64"), (128, "prefill, 65,536 tokens"))
        ),
    ]
    cells = [[label, _pair(row)] for label, row in table]
    for label, name in (("V3.2's metadata", "metadata"), ("V4's metadata", "v4_metadata")):
        row = _one(results[name]["round"], batch=1, steps=3)
        cells.append([f"{label} for a round, host", _pair(row, "host_us")])
        cells.append(["The same, GPU", _pair(row, "gpu_us")])
    for batch, chosen in ((64, 64), (1, 16384)):
        row = _one(gather["gathering"], batch=batch, chosen=chosen)
        label = f"Gathering {chosen:,} pages, batch {batch}, beside torch"
        cells.append([label, _pair(row, stock="torch")])
    sparse = _pair(_one(gather["decoding"], batch=8), stock="dense_tensor_cores")
    cells.append([f"Decode of one page in 16, 8{TIMES}64K, beside FlashInfer's dense", sparse])
    for count in (1, 512):
        row = _pair(_one(softmax, rows=count), stock="flashinfer")
        cells.append([f"Softmax, {count}{TIMES}129,280, beside FlashInfer", row])
    return markdown(cells, ["Work", "µs"])
