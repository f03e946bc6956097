"""The package's one logger."""

import functools
import logging

logger = logging.getLogger("dist_tiedsave")


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning that would otherwise be repeated at every checkpoint."""
    logger.warning(message)
