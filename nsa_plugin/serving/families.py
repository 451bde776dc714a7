"""The model families that the plugin serves."""

from nsa_plugin.serving.dsa.adapter import DsaAdapter
from nsa_plugin.serving.family import Adapter
from nsa_plugin.serving.v4.adapter import V4Adapter

FAMILIES: tuple[type[Adapter], ...] = (V4Adapter, DsaAdapter)
"""A model belongs to the first family that recognises it."""
