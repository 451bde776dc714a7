"""PROBE_JUDGE: after each forward pass of V4.1, `v41_judge` judges some of its rows.

Each layer that selects copies its inputs and its slots into buffers of ours, in a graph as well.
While "block" is among the switches, one of each row's candidate blocks is wrong. With "no-wait",
it is an error for the plugin's selection to wait for the GPU.
"""

import torch
import v41_judge

LAYER = "sglang.srt.models.deepseek_v4.MQALayer"
PLUGIN = "nsa_plugin.serving.v4"
MAX_ROWS, TAIL, SLACK = 2048, 128, 0.1
CANDIDATE_BLOCKS = 2048
FINDINGS = []
_modules, _buffers, _attended = {}, {}, {}


def plant(around, switches):
    with torch.inference_mode(False):
        is_wrong = torch.zeros((), dtype=torch.int32, device="cuda")

    def forward(original, runner, batch, *args, **kwargs):
        if runner.is_draft_worker:
            return original(runner, batch, *args, **kwargs)
        is_wrong.fill_("block" in switches())
        requests = batch.req_pool_indices.tolist()
        result = original(runner, batch, *args, **kwargs)
        if torch.distributed.get_rank() == 0:
            judge_batch(runner, batch, requests, bool(result.can_run_graph))
        return result

    def select_topk(original, scores, lengths, k, **options):
        result = original(scores, lengths, k, **options)
        if k == CANDIDATE_BLOCKS:
            v41_judge.move_one_block(result, is_wrong)
        return result

    def without_waiting(original, *args):
        torch.cuda.set_sync_debug_mode("error" if "no-wait" in switches() else "default")
        original(*args)
        torch.cuda.set_sync_debug_mode("default")

    around("sglang.srt.model_executor.model_runner.ModelRunner.forward", forward)
    around("sglang.srt.managers.scheduler.Scheduler.get_internal_state", report)
    around(f"{LAYER}._forward_prepare", keep_inputs)
    around(f"{LAYER}._normalize_q_lora", keep_latent)
    around(f"{PLUGIN}.attention.WindowAttention.attend_into", keep_selection)
    around(f"{PLUGIN}.v41_indexer.selection.select_topk", select_topk)
    around(f"{PLUGIN}.v41_indexer.prefill.Fp4Prefill.select_projected", without_waiting)
    around(f"{PLUGIN}.v41_indexer.decode.Fp4Decode.index", without_waiting)


def keep(layer_id, **tensors):
    for name, tensor in tensors.items():
        if (layer_id, name) not in _buffers:
            with torch.inference_mode(False):
                shape = (MAX_ROWS, *tensor.shape[1:])
                _buffers[layer_id, name] = torch.zeros(shape, dtype=tensor.dtype, device="cuda")
        _buffers[layer_id, name][: len(tensor)] = tensor


def keep_inputs(original, layer, x, positions, *args, **kwargs):
    if layer.indexer is not None:
        _modules[layer.layer_id] = layer
        keep(layer.layer_id, x=x, positions=positions)
    return original(layer, x, positions, *args, **kwargs)


def keep_latent(original, layer, q_lora):
    result = original(layer, q_lora)
    if layer.indexer is not None:
        keep(layer.layer_id, q_lora=result[0])
    return result


def keep_selection(original, attention, out, batch, tables, layer_id, ratio, q, sinks, rows):
    if ratio and layer_id in _modules:
        _attended[layer_id] = rows
        keep(layer_id, selected=tables.sparse_page_indices(ratio)[:rows])
    original(attention, out, batch, tables, layer_id, ratio, q, sinks, rows)


def rows_by_request(batch, count, layer_id):
    """Return what to call these rows, and how many each request has."""
    if batch.forward_mode.is_decode():
        return "decode", [1] * count
    if batch.forward_mode.is_target_verify():
        return "verify", [batch.spec_info.draft_token_num] * count
    new = batch.extend_seq_lens_cpu
    if _attended[layer_id] == sum(new):
        return "prefill", new
    return "tail", [min(rows, TAIL) for rows in new]


def spread(rows):
    """Decode steps are many, so each has only a few rows judged."""
    count = 3 if rows < TAIL // 2 else 12
    return sorted({(rows - 1) * index // (count - 1) for index in range(count)})


@torch.no_grad()
def judge_batch(runner, batch, requests, in_graph):
    layers, kinds = [], {}
    for layer_id, module in sorted(_modules.items()):
        kinds[layer_id], counts = rows_by_request(batch, len(requests), layer_id)
        by_row = [each for each, rows in zip(requests, counts, strict=True) for _ in range(rows)]
        names = ("x", "q_lora", "positions", "selected")
        kept = {name: _buffers[layer_id, name][: len(by_row)] for name in names}
        layers.append(v41_judge.Layer(module, requests=by_row, **kept))
    caches = runner.token_to_kv_pool, runner.req_to_token_pool.req_to_token
    for layer, row, error in v41_judge.judge(layers, *caches, spread, SLACK):
        FINDINGS.append(
            {
                "kind": kinds[layer.module.layer_id],
                "in_graph": in_graph,
                "role": layer.role,
                "tokens": int(layer.positions[row]) + 1,
                "error": min(error, 1e9),
            }
        )


def report(original, *args):
    reply = original(*args)
    reply.internal_state["judged"] = list(FINDINGS)
    return reply
