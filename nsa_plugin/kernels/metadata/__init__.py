"""Building and copying the metadata of a CUDA graph replay."""
