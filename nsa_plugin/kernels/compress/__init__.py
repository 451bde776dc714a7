"""DeepSeek-V4's compressor, and the plan of its steps."""

from nsa_plugin.kernels.compress.ops import TOKEN_BYTES, compress_attention, compress_into_cache

__all__ = ["TOKEN_BYTES", "compress_attention", "compress_into_cache"]
