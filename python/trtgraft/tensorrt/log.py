"""A TensorRT logger that keeps errors for exceptions and passes everything to `logging`."""

from __future__ import annotations

import logging
import re
import threading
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
    """TensorRT keeps the first logger of a process, so each TensorRT has exactly one."""

    def __init__(self, module: Any) -> None:
        errors: deque[tuple[float, int, str]] = deque(maxlen=_ERRORS_KEPT)

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                level = _LEVELS[int(severity)]
                if level >= logging.ERROR:
                    text = _SOURCE_PREFIX.sub("", message.strip())
                    errors.append((time.monotonic(), threading.get_ident(), text))
                _python_log.log(level, "%s", message)

        self._errors = errors
        self.logger = Logger()

    def failed_since(self, moment: float) -> bool:
        """Whether this thread has had an error after a `time.monotonic()` reading."""
        me = threading.get_ident()
        return any(when >= moment and thread == me for when, thread, _ in list(self._errors))

    def all_since(self, moment: float) -> list[str]:
        """The distinct errors after a `time.monotonic()` reading."""
        return list(dict.fromkeys(text for when, _, text in list(self._errors) if when >= moment))

    def errors_since(self, moment: float) -> str:
        """The first few of those, one to a line."""
        return "\n".join(self.all_since(moment)[:_ERRORS_SHOWN]) or "TensorRT gave no reason."
