"""What is known of each engine: a JSON file that every stage adds to as soon as it can."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.whole_models.catalogue import stem
from onnx_patch import atomic_write

BASELINE = "none"
FLOOR = "floor"
PEER = "torch_compile"

Record = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """One variant of one model. A variant is `floor`, or a policy and the rules to leave out."""

    model: str
    variant: str
    folder: Path
    results: Path

    @property
    def source(self) -> Path:
        return self.folder / f"{stem(self.model, self.variant == FLOOR)}.onnx"

    @property
    def engine(self) -> Path:
        return self.folder / f"{self.model}.{self.variant}.engine"

    @property
    def log(self) -> Path:
        return self._file.with_suffix(".log")

    @property
    def _file(self) -> Path:
        return self.results / f"{self.model}.{self.variant}.json"

    def read(self) -> Record:
        return json.loads(self._file.read_text()) if self._file.exists() else {}

    def start(self, **facts: Any) -> None:
        """Forgets the last engine."""
        self.engine.unlink(missing_ok=True)
        self._file.unlink(missing_ok=True)
        self.results.mkdir(parents=True, exist_ok=True)
        self.add(model=self.model, variant=self.variant, **facts)

    def add(self, **facts: Any) -> None:
        text = json.dumps(self.read() | facts, indent=1)
        with atomic_write(self._file) as file:
            file.write(text.encode())

    def fail(self, cause: str) -> None:
        """Blames the first step that has left no result."""
        self.add(**{"compare_failure" if "build_seconds" in self.read() else "failure": cause})

    @property
    def is_built(self) -> bool:
        return "build_seconds" in self.read() and self.engine.exists()

    def was_tried(self, level: int | None) -> bool:
        """Whether building again would only repeat what is recorded."""
        record = self.read()
        return (self.is_built or "failure" in record) and record["level"] == level
