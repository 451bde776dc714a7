"""A second name for the gathering references and `sparse_attention`, which programs may use."""

from nsa_plugin.reference.attention import sparse_attention
from nsa_plugin.reference.select import gather_kv_pages, gather_kv_slots, selected_pages

__all__ = ["gather_kv_pages", "gather_kv_slots", "selected_pages", "sparse_attention"]
