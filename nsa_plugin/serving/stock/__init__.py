"""Stock SGLang as every model family sees it. Nothing here imports the rest of `serving/`.

Releases are told apart by their seams. A version number decides only where behaviour changed behind
an unchanged seam, and each such place calls `release.is_before`.
"""
