"""The lists that `explain` and `status` print."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping


def section(heading: str, lines: Iterable[str]) -> list[str]:
    """Return an empty line, the heading and the indented lines, or nothing if there are none."""
    indented = [f"  {line}" for line in lines]
    return ["", heading, *indented] if indented else []


def by_reason(reasons: Mapping[str, str]) -> list[str]:
    """Return a line for each reason, with all the features that it holds for."""
    features = defaultdict(list)
    for feature, reason in reasons.items():
        features[reason].append(feature)
    return [f"{'; '.join(names)} ({reason})" for reason, names in features.items()]
