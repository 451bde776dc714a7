"""Integer arithmetic for the host. Triton's own `cdiv` is many times slower to call."""


def cdiv(dividend: int, divisor: int) -> int:
    """Divide, and round up."""
    return -(-dividend // divisor)
