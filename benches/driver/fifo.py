"""Tells the moment at which a task runs, which a peer's own way of waiting would round up."""

import os
import select
from pathlib import Path

from .process import Failure

# Far longer than any array here takes. A task that fails writes nothing, so only this ends the wait.
PATIENCE_SECONDS = 120


class Fifo:
    def __init__(self, path: Path) -> None:
        os.mkfifo(path)
        # Being a writer too, it sees no end of file between tasks.
        self._descriptor = os.open(path, os.O_RDWR)
        self.writer = ["/bin/sh", "-c", 'echo > "$0"', str(path)]

    def wait(self) -> None:
        """Returns once the command `writer` has run."""
        if not select.select([self._descriptor], [], [], PATIENCE_SECONDS)[0]:
            raise Failure(f"no task wrote to the FIFO in {PATIENCE_SECONDS} s")
        os.read(self._descriptor, 1)
