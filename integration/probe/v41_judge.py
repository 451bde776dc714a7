"""A judge of V4.1's selections, in float64. It uses nothing of the plugin's.

It sees a layer's inputs and the slots that its attention reads, and so has to work out the
candidate blocks for itself. The queries and the dequantised keys come from stock's own modules.
"""

from typing import NamedTuple

import torch

BLOCK = 8


class Layer(NamedTuple):
    """One layer's rows. `requests` are their rows of `req_to_token`."""

    module: torch.nn.Module
    x: torch.Tensor
    q_lora: torch.Tensor
    positions: torch.Tensor
    requests: list
    selected: torch.Tensor

    @property
    def role(self):
        indexer = self.module.indexer
        if indexer.uses_candidates:
            return "among candidates"
        return "publishing" if indexer.is_candidate_source else "full"


def judge(layers, pool, req_to_token, sample, slack):
    """Yield (layer, row, error) for the rows that `sample` picks from each layer's count.

    An error is how far a selection is from the best, in standard deviations of the row's scores.
    Blocks within `slack` of the last candidate may count as candidates or not.
    """
    margins = {}
    for layer in layers:
        module, indexer = layer.module, layer.module.indexer
        queries = indexer.queries(layer.q_lora, module.freqs_cis[layer.positions]).double()
        weights, ratio = indexer.head_weights(layer.x).double(), module.compress_ratio
        for row in sample(len(layer.requests)):
            seen = (int(layer.positions[row]) + 1) // ratio
            slots = req_to_token[layer.requests[row], ::ratio][:seen].long() // ratio
            keys = pool.get_low_ratio_index_k_dequant(module.layer_id, slots).double()
            scores = torch.einsum("kc,hc->kh", keys, queries[row]).clamp(min=0) @ weights[row]
            scores = scores / scores.std() if seen > 1 else scores
            if indexer.is_candidate_source:
                margins[row] = _margins(scores, indexer.candidate_topk_blocks)
            margin = margins[row] if indexer.uses_candidates else torch.full_like(scores, torch.inf)
            yield layer, row, _error(layer.selected[row], slots, scores, margin, slack)


def _margins(scores, count):
    """Return, for each key, how far its block's best score is above the last candidate's."""
    padded = torch.cat([scores, scores.new_full((-len(scores) % BLOCK,), -torch.inf)])
    best = padded.view(-1, BLOCK).max(1).values
    best[-1:] = torch.inf
    last = best.topk(count).values[-1] if len(best) > count else -torch.inf
    return (best - last).repeat_interleave(BLOCK)[: len(scores)]


def _error(selected, slots, scores, margin, slack):
    count = min(len(selected), len(slots))
    is_picked = torch.isin(slots, selected[:count])
    if is_picked.sum() != count or (selected[count:] != -1).any():
        return torch.inf
    passed_over = scores[~is_picked & (margin > slack)]
    if not len(passed_over):
        return 0.0
    outranked, outside = passed_over.max() - scores[is_picked].min(), -margin[is_picked].min()
    return float(torch.stack([outranked, outside]).max().nan_to_num(torch.inf).clamp(min=0))


def move_one_block(blocks, is_on):
    """In each row, the first candidate whose next block is no candidate gives way to that block."""
    has_gap = (blocks.diff(dim=1) > 1).int()
    first = has_gap.argmax(1, keepdim=True)
    blocks.scatter_add_(1, first, has_gap.gather(1, first) * is_on)
