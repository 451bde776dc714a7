"""For `nsa-plugin check`: what a server would leave to stock on this SGLang, whatever its flags."""

from __future__ import annotations

from collections.abc import Sequence

from nsa_plugin.serving import runtime
from nsa_plugin.serving.families import FOUNDATION, families
from nsa_plugin.serving.flags import NAME
from nsa_plugin.serving.stock import flags, release
from nsa_plugin.serving.stock.factories import REGISTRY
from nsa_plugin.serving.stock.seam import Seam, calls, first_misfit
from nsa_plugin.serving.verifier import graphs

_LOAD_PLUGINS = calls("sglang.srt.plugins.load_plugins", "", "`check` loads us as a server would.")


def require_visible() -> None:
    """Load plugins as a server would, and raise unless this one is among them."""
    _LOAD_PLUGINS()
    if NAME not in REGISTRY.get():
        raise RuntimeError(
            "it was not loaded: pip-install it, and allow it in SGLANG_PLUGINS if set"
        )
    release.require_supported()


def misfits() -> list[str]:
    """Name each feature whose seams do not fit, with the reason. This imports much of SGLang."""
    found = (
        f"{name} is left to stock: {misfit}"
        for name, seams in _seams_by_user()
        if (misfit := first_misfit(seam for seam in seams if not seam.is_too_new()))
    )
    return list(dict.fromkeys(found))


def _seams_by_user() -> list[tuple[str, Sequence[Seam]]]:
    users: list[tuple[str, Sequence[Seam]]] = [
        ("everything", FOUNDATION),
        ("deterministic inference", flags.DETERMINISTIC_LISTS),
        ("the verifier", graphs.SEAMS),
        *((name, [seam]) for name, seam in runtime.HOOKS.items()),
    ]
    for family in families():
        users.append((f"the backend for {family.models}", family.seams))
        drafts = [factory.seam for factory in family.draft_factories]
        users.append((f"the draft model for {family.models}", drafts))
        users += [(kind.name, kind.seams) for kind in family.all_features()]
    return users
