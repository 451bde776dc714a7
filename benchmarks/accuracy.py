"""How far a kernel's result is from another."""


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
