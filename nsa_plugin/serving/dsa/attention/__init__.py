"""The forms of attention that the fast path computes, and the store of their keys."""
