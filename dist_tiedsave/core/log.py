"""The package's one logger."""

import functools
import logging

logger = logging.getLogger("dist_tiedsave")


@functools.cache
def warn_once(message: str) -> None:
    """For what would otherwise be said again at every checkpoint."""
    logger.warning(message)
