"""How the tests launch deterministic inference. A test keeps the manual's line the same."""

DETERMINISTIC = "--enable-deterministic-inference"
TRITON_GEMMS = {
    "SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM": "0",
    "SGLANG_ENABLE_DETERMINISTIC_FLASHINFER_BI_KERNELS": "0",
}
"""DeepGEMM's would take minutes to compile, and FlashInfer's need the newest libraries."""
ONE_TREE = {"NCCL_MAX_NCHANNELS": "1", "SGLANG_DETERMINISTIC_NCCL_NCHANNELS": "1"}
"""Between hosts, which ranks on one GPU pretend to be, half of NCCL's channels sum along a second
tree. The order of a token's sum would then follow its place in the batch."""
VARIABLES = TRITON_GEMMS | ONE_TREE
