"""How the tests launch deterministic inference. A test keeps the manual's line the same."""

DETERMINISTIC = "--enable-deterministic-inference"
EARLIER_VARIABLES = {
    "SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM": "0",
    "SGLANG_ENABLE_DETERMINISTIC_FLASHINFER_BI_KERNELS": "0",
    "NCCL_MAX_NCHANNELS": "1",
    "SGLANG_DETERMINISTIC_NCCL_NCHANNELS": "1",
}
"""The launch line of earlier releases has these, and must keep working."""
