"""The library's logger. FRONTEND_LOG, set to a level such as "info", prints it on standard error."""

import logging
import os

logger = logging.getLogger("frontend")

if _level := os.environ.get("FRONTEND_LOG"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("frontend: %(message)s"))
    logger.addHandler(_handler)
    logger.propagate = False  # or a program that logs too would print each line twice
    try:
        logger.setLevel(_level.upper())
    except ValueError:
        logger.warning("FRONTEND_LOG is %r, which is no level; use info or debug", _level)
