"""Repeats jobs' progress lines in the terminal. It reads their logs, so it works wherever they run."""

import sys
import threading
from collections.abc import Callable
from pathlib import Path

from fairl_steps.core.progress import MARK


class Watcher(threading.Thread):
    def __init__(self, logs: dict[str, Path], each_round: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self.logs, self.each_round = logs, each_round
        self.read = {name: log.stat().st_size if log.exists() else 0 for name, log in logs.items()}
        self.stopping = threading.Event()

    def run(self) -> None:
        while not self.stopping.wait(1):
            self._round()

    def stop(self) -> None:
        self.stopping.set()
        self.join()
        self._round()

    def _round(self) -> None:
        for name, log in self.logs.items():
            if not log.exists() or log.stat().st_size <= self.read[name]:
                continue
            with log.open("rb") as file:
                file.seek(self.read[name])
                whole_lines, newline, _ = file.read().rpartition(b"\n")
            self.read[name] += len(whole_lines + newline)
            for line in whole_lines.decode(errors="replace").splitlines():
                if line.startswith(MARK):
                    sys.stderr.write(line.replace("] ", f"] {name}: ", 1) + "\n")
        self.each_round()
