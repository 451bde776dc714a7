"""Every variant of the CUDA kernels that a launcher may compile."""

from nsa_plugin.kernels.attention import masked, sparse_mla, v4_prefill, window
from nsa_plugin.kernels.block_sparse import (
    attention_by_block,
    attention_by_row,
    attention_by_union,
    selection_hopper,
)
from nsa_plugin.kernels.invariant import fp4_experts
from nsa_plugin.kernels.select import fp4_scores, topk


def cuda_variants():
    """Return each variant's source, and the macros that choose it."""
    builds = [(masked.SOURCE, masked.constants_for(*widths)) for widths in masked.KEYS_PER_TILE]
    builds += [(sparse_mla.SOURCE, {"FP8": f, "HEADS": h}) for f in (0, 1) for h in (8, 16)]
    builds += [(sparse_mla.SOURCE, {"FP8": 0, "ROTARY": 0, "HEADS": h}) for h in (8, 16)]
    builds += [(source, macros | {"HAS_SINKS": 1}) for source, macros in builds[1:4]]  # Hy4's
    builds += [(window.SOURCE, {"HEADS": heads}) for heads in (8, 16)]
    builds += [(v4_prefill.SOURCE, {"HEADS": heads}) for heads in (8, 16)]
    builds += [(topk.SOURCE, {"THREADS": threads}) for threads in topk.THREADS]
    for plan in (fp4_scores.SINGLE_ROWS, fp4_scores.GROUPED_ROWS):
        builds += [(fp4_scores.SOURCE, {**plan.variant(), "ADDS": adds}) for adds in (0, 1)]
    for routes, blocks in ((8, 1), (8, 256), (16, 256), (64, 256)):
        plan = fp4_experts.choose_plan(routes, blocks, 512, 4096)
        builds.append((fp4_experts.SOURCE, plan.variant()))
    for fp8 in (0, 1):
        builds += [(attention_by_block.SOURCE, {"FP8": fp8})]
        for width in (128, 256):
            builds += [(attention_by_union.SOURCE, {"WIDTH": width, "FP8": fp8})]
            variants = [attention_by_row.choose_variant(width, fp8, group) for group in (8, 16)]
            builds += [(attention_by_row.SOURCE, variant.macros()) for variant in variants]
    builds += [
        (selection_hopper.SCORES_SOURCE, plan.scores_variant()) for plan in selection_hopper.PLANS
    ]
    searches = (plan for plan in selection_hopper.PLANS if not plan.fp8_keys)
    builds += [(selection_hopper.BEST_SOURCE, plan.search_variant()) for plan in searches]
    return builds
