"""What deterministic inference needs outside attention, for any family.

A family lists `features.INVARIANT_OPS`, and its `check` calls `launch.settle`.
"""
