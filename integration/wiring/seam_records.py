"""The two records of our seams: the manual's list, and digests of the functions that we mirror.

After reading what changed, bring both up to date with `python -m integration.wiring.seam_records`.
"""

import json
from collections import defaultdict
from pathlib import Path

from nsa_plugin.serving import entry, fit
from nsa_plugin.serving.stock import digests, seam
from nsa_plugin.serving.stock.seam import Use

PAGE = Path(__file__).parents[2] / "docs/seams.md"
START, END = "<!-- seams -->\n", "<!-- end of seams -->"


def declared():
    entry.install()
    fit.misfits()
    return sorted(set(seam.DECLARED), key=lambda each: (each.path, each.reason))


def table():
    """Return Markdown with a line for each reason to change SGLang, then what we only use."""
    changed, used = defaultdict(list), defaultdict(list)
    for each in declared():
        *_, owner, names = each.path.split(".")
        name = " or ".join(f"`{name}`" for name in names.split("|")) + "\\*" * each.mirrored
        if each.use in (Use.CALL, Use.READ):
            used[owner].append(name)
        else:
            changed[each.use.value, each.reason].append((owner, name))
    lines = []
    for (use, reason), places in changed.items():
        owners, names = (", ".join(dict.fromkeys(column)) for column in zip(*places, strict=True))
        lines.append(f"- {owners}: {use} {names}. {reason}")
    lines += ["", "These we only call or read:", ""]
    lines += [f"- {owner}: {', '.join(dict.fromkeys(names))}" for owner, names in used.items()]
    return "\n".join(lines) + "\n"


def published():
    return PAGE.read_text().partition(START)[2].partition(END)[0]


def digest_here(each):
    return () if each.is_too_new() else (digests.digest(each.owner, each.name),)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().replace(START + published() + END, START + table() + END))
    known = digests.known()
    read = {
        each.path: sorted({*known.get(each.path, ()), *digest_here(each)})
        for each in declared()
        if each.mirrored
    }
    digests.FILE.write_text(json.dumps(read, indent=1) + "\n")
