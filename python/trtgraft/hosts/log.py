"""A TensorRT logger that keeps errors for exceptions and passes everything to `logging`."""

from __future__ import annotations

import logging
import re
import time
from collections import deque
from typing import Any

_python_log = logging.getLogger("trtgraft.tensorrt")
_python_log.addHandler(logging.NullHandler())

# By TensorRT's severity: internal error, error, warning, info, verbose.
_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_SOURCE_PREFIX = re.compile(r"^\d+: (\[[^\]]*\] )?")
_ERRORS_KEPT = 256
_ERRORS_SHOWN = 4


class Log:
    """TensorRT keeps the first logger of a process, so each host has exactly one."""

    def __init__(self, module: Any) -> None:
        errors: deque[tuple[float, str]] = deque(maxlen=_ERRORS_KEPT)

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                level = _LEVELS[int(severity)]
                if level >= logging.ERROR:
                    errors.append((time.monotonic(), _SOURCE_PREFIX.sub("", message.strip())))
                _python_log.log(level, "%s", message)

        self._errors = errors
        self.logger = Logger()

    def errors_since(self, moment: float) -> str:
        """The first distinct errors after a `time.monotonic()` reading, one to a line."""
        messages = dict.fromkeys(text for when, text in list(self._errors) if when >= moment)
        return "\n".join(list(messages)[:_ERRORS_SHOWN]) or "TensorRT gave no reason."
