"""The plugin's logger."""

import functools
import logging

logger = logging.getLogger("nsa_plugin")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("nsa_plugin: %s", message)
