"""Ties the verifier to SGLang. Nothing here is installed unless it is switched on."""
