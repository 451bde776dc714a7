"""Faults in our attention ops, each on while its word is among the probe's switches.

"row": in a mixed batch, the last row gets the result of the one before it.
"late-slot": V4's 1,001st selected token is the first one again.
"""

import sys

import batch_log

V4_OPS = ("window_sparse_attention", "window_prefill_attention")
OPS = (*V4_OPS, "sparse_mla_attention", "masked_attention")
LATE_COLUMN = 1000


def plant(around, switches):
    def with_a_wrong_row(original, *args, **kwargs):
        result = original(*args, **kwargs)
        if batch_log.is_mixed and "row" in switches():
            result[-1] = result[-2]
        return result

    def with_a_wrong_slot(original, q, window, compressed, *args, **kwargs):
        is_wide = compressed is not None and compressed.slots.shape[1] > LATE_COLUMN
        if is_wide and "late-slot" in switches():
            compressed = compressed._replace(slots=compressed.slots.clone())
            compressed.slots[:, LATE_COLUMN] = compressed.slots[:, 0]
        return original(q, window, compressed, *args, **kwargs)

    for hook, ops in ((with_a_wrong_row, OPS), (with_a_wrong_slot, V4_OPS)):
        for op in ops:
            for module in modules_with(op):
                around(f"{module}.{op}", hook)


def modules_with(name):
    """Find the op where the server calls it. The verifier's references have the same names."""
    serving = [path for path in list(sys.modules) if path.startswith("nsa_plugin.serving.")]
    return [path for path in serving if name in vars(sys.modules[path])]
