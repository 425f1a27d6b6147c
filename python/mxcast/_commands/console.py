"""What a command tells its user on standard error: progress, warnings, and why it gives up."""

import sys
import time


class Failure(Exception):
    """A command cannot do its work. The message is all that the user sees."""


def say(kind: str, message: str) -> None:
    """Prints a message that may quote a model's files, whose control characters are escaped."""
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)
    print(f"{kind}: {text}", file=sys.stderr)


class Progress:
    """Counts tokens: in one line on a terminal, and in a line for each quarter in a log."""

    def __init__(self, verb: str, total: int) -> None:
        self._verb, self._total, self._done = verb, total, 0
        self._start = time.monotonic()
        self._show()

    def advance(self, tokens: int) -> None:
        before, self._done = self._done, self._done + tokens
        if sys.stderr.isatty() or 4 * self._done // self._total > 4 * before // self._total:
            self._show()

    def _show(self) -> None:
        done, total = self._done, self._total
        line = f"{self._verb}: {done} of {total} tokens"
        if 0 < done < total:
            line += f", {(time.monotonic() - self._start) * (total - done) / done:.0f} s left"
        if sys.stderr.isatty():
            print(f"\r\x1b[K{line}", end="\n" * (done >= total), file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr)
