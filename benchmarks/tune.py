"""Measure the kernels' tuning tables on this GPU, and print them: python -m benchmarks.tune

splits: the split tables of kernels/attention/sparse_mla.py.
window: the split tables of kernels/attention/window.py.
topk:   the fastest plan for each shape, beside the one that kernels/select/topk.py chooses.
costs:  the costs by which the server chooses between masked and gathered prefill.
stock:  a prefill row's cost in SGLang's kernels.
ranks:  the costs by which the server decides to split a prefill across ranks.

The last two need SGLang, and run only when named.
"""

import argparse
import functools
from functools import partial

import torch
from tabulate import tabulate

from benchmarks.timing import cold_us
from nsa_plugin.kernels.attention import gathered, masked, sparse_mla
from nsa_plugin.kernels.attention.layout import LATENT, ROPE
from nsa_plugin.kernels.common.cuda import is_hopper
from nsa_plugin.kernels.select import topk
from nsa_plugin.reference.attention import as_fp8_rows

DEVICE = torch.device("cuda", 0)
TOP_K, SCALE = 2048, 0.135
CACHE_SLOTS = 2**20
"""Decode selects among so many tokens, so that its reads miss the L2 cache."""
DECODE_ROWS = sorted(
    {1, 4, 7, 8, *range(11, 133, 11), 62, 70, 92, *range(154, 397, 22), 440, 528, 616}
)
"""Most are multiples of 11, since a wave of blocks on 132 SMs ends at those."""
CALLS, REPEATS = 6, 5
MARGIN = 1.02
"""A table keeps its previous entry until another is faster by this factor."""
TOPK_ROWS, TOPK_LENGTHS = (4, 16, 64, 128, 2048), (8192, 32768, 131072)
CHUNK, CONTEXT = 8192, 32768
"""Prefill costs are for a request's last CHUNK tokens out of CONTEXT."""
RANKS = {"V3.2": (16, 192, 128), "GLM": (8, 256, 256)}
"""A rank at TP 8 has these heads, key width and value width."""


def normal(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def integers(values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


@functools.cache
def latent_cache(kv):
    keys = normal(CACHE_SLOTS, LATENT + ROPE)
    if kv == "bf16":
        return keys
    return as_fp8_rows(keys[:, :LATENT], keys[:, LATENT:]).view(torch.float8_e4m3fn)


def split_times(kv, heads):
    """Return a decode launch's microseconds by its rows, and then by its splits."""
    most, cache = max(DECODE_ROWS), latent_cache(kv)
    q_nope, q_rope = normal(most, heads, LATENT), normal(most, heads, ROPE)
    out = torch.empty_like(q_nope)
    picks = torch.randint(CACHE_SLOTS, (CALLS, most, TOP_K), device=DEVICE, dtype=torch.int32)

    def time(rows, splits):
        plan = sparse_mla.Plan(heads, splits)
        run = partial(sparse_mla.run_plan, plan, q_nope[:rows], q_rope[:rows], cache)
        return cold_us([partial(run, own[:rows], SCALE, out[:rows]) for own in picks], REPEATS)

    return {rows: {n: time(rows, n) for n in gathered.SPLITS} for rows in DECODE_ROWS}


def split_table(times):
    """Return {most rows: splits}. A last run of 1 is left out, since that is the default."""
    runs = []
    for rows, by_splits in times.items():
        best = min(by_splits, key=by_splits.get)
        if runs and by_splits[runs[-1][1]] <= MARGIN * by_splits[best]:
            _, best = runs.pop()
        runs.append((rows, best))
    return dict(runs[:-1] if runs[-1][1] == 1 else runs)


def print_splits():
    for name, kv, heads in (
        ("_BF16_SPLITS", "bf16", 16),
        ("_FP8_SPLITS[8]", "FP8", 8),
        ("_FP8_SPLITS[16]", "FP8", 16),
    ):
        times = split_times(kv, heads)
        losses = {
            rows: by_splits[sparse_mla.tuned_splits(rows, heads, kv == "FP8")]
            / min(by_splits.values())
            for rows, by_splits in times.items()
        }
        worst = max(losses, key=losses.get)
        print(f"{name} = {split_table(times)}")
        print(f"# The table in use loses at most {losses[worst] - 1:.1%}, at {worst} rows.")


def print_window():
    from benchmarks.window import split_times as window_times

    print("_SPLITS =", {heads: split_table(window_times(heads)) for heads in (8, 16)})


def print_topk():
    plans = [topk.Plan(min(topk.THREADS), 1)]
    plans += [topk.Plan(max(topk.THREADS), blocks) for blocks in topk.BLOCKS]
    table = []
    for length in TOPK_LENGTHS:
        for count in TOPK_ROWS:
            scores, lengths = torch.randn(count, length, device=DEVICE), integers([length] * count)
            rows = topk.Rows(
                scores, lengths, starts=None, offsets=None, page_table=None, table_rows=None
            )
            out = lengths.new_empty(count, TOP_K)
            # The calls share their scores, which a layer too finds in the L2 cache if they fit.
            times = {
                plan: cold_us([partial(topk.run_plan, plan, rows, 64, out)] * CALLS, REPEATS)
                for plan in plans
            }
            best, chosen = min(times, key=times.get), topk.choose_plan(count, length, DEVICE)
            table.append((count, length, str(best), times[best], str(chosen), times[chosen]))
    print(tabulate(table, ("rows", "length", "fastest", "µs", "in use", "µs")))


@functools.cache
def prefill_picks():
    """Each row selects TOP_K tokens of the prefix, ascending as our top-k gives them."""
    noise = torch.rand(CHUNK, CONTEXT - CHUNK, device=DEVICE)
    return noise.topk(TOP_K).indices.sort().values.int()


def nanoseconds(call, units):
    """Return the time of a call for each of its units of work, to three digits."""
    return float(f"{1000 * cold_us([call], REPEATS) / units:.3g}")


def gathered_row_ns(kv, heads):
    q_nope, q_rope = normal(CHUNK, heads, LATENT), normal(CHUNK, heads, ROPE)
    inputs = (q_nope, q_rope, latent_cache(kv), prefill_picks(), SCALE)
    return nanoseconds(partial(sparse_mla.sparse_mla_attention, *inputs), CHUNK)


def absorbed_head_ns(heads, key_width, value_width):
    """The absorbed form multiplies each head's query into the latent space, and its result back."""
    q, into_latent = normal(heads, CHUNK, key_width - ROPE), normal(heads, key_width - ROPE, LATENT)
    mixed, from_latent = normal(heads, CHUNK, LATENT), normal(heads, LATENT, value_width)
    return nanoseconds(lambda: (q @ into_latent, mixed @ from_latent), CHUNK * heads)


def multiply_add_ns(heads, key_width, value_width):
    """The masked form computes every pair of a query and a key that it may see."""
    q, k = normal(CHUNK, heads, key_width), normal(CONTEXT, heads, key_width)
    v, bounds = normal(CONTEXT, heads, value_width), (integers([0, CHUNK]), integers([0, CONTEXT]))
    call = partial(masked.masked_attention, q, k, v, prefill_picks(), *bounds, SCALE)
    pairs = CHUNK * (CONTEXT - CHUNK // 2)
    return nanoseconds(call, pairs * heads * (key_width + value_width))


def expanded_byte_ns(heads, key_width, value_width):
    """The masked form first gathers the latent, expands it, and joins the keys' two parts."""
    plain, cache = key_width - ROPE, latent_cache("bf16")
    up, slots = normal(LATENT, heads * (plain + value_width)), torch.arange(CONTEXT, device=DEVICE)

    def expand():
        latent = cache[slots]
        both = (latent[:, :LATENT] @ up).view(CONTEXT, heads, -1)
        return torch.cat([both[..., :plain], latent[:, None, LATENT:].expand(-1, heads, -1)], 2)

    written = LATENT + ROPE + heads * (plain + value_width + key_width)
    return nanoseconds(expand, 2 * written * CONTEXT)


def print_costs():
    shapes = [(kv, heads) for kv in ("bf16", "FP8") for heads in (8, 16, 32, 64)]
    print("GATHERED_ROW_NS =", {shape: gathered_row_ns(*shape) for shape in shapes})
    for measure in (absorbed_head_ns, multiply_add_ns, expanded_byte_ns):
        costs = {model: measure(*rank) for model, rank in RANKS.items()}
        print(measure.__name__.upper(), "=", costs)


def print_stock():
    from benchmarks import stock_attention

    costs, lengths = {}, integers([TOP_K] * CHUNK)
    for kv in ("bf16", "FP8"):
        for heads in (16, 32, 64):
            q_nope, q_rope = normal(CHUNK, heads, LATENT), normal(CHUNK, heads, ROPE)
            cache = latent_cache(kv)[:CONTEXT]
            rivals = stock_attention.rivals("prefill", q_nope, q_rope, cache, lengths, SCALE)
            default = rivals[stock_attention.DEFAULTS["prefill", kv.lower()]]
            costs[kv, heads] = nanoseconds(partial(default, prefill_picks()), CHUNK)
    print("STOCK_ROW_NS =", costs)


def print_ranks():
    from benchmarks.split_costs import print_split_costs

    print_split_costs()


TABLES = {
    "splits": print_splits,
    "window": print_window,
    "topk": print_topk,
    "costs": print_costs,
    "stock": print_stock,
    "ranks": print_ranks,
}


def main(argv=None):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tune",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(TABLES)}")
    names = parser.parse_args(argv).names or ("splits", "topk", "costs")
    if unknown := set(names) - set(TABLES):
        parser.error(f"there is no table {', '.join(sorted(unknown))}")
    if not (torch.cuda.is_available() and is_hopper(DEVICE)):
        parser.error("tuning needs a Hopper GPU")
    torch.manual_seed(0)
    print(f"# {torch.cuda.get_device_name(DEVICE)}, torch {torch.__version__}")
    for name in names:
        print(f"\n# {name}", flush=True)
        TABLES[name]()


if __name__ == "__main__":
    main()
