"""A job's progress on stderr: a live panel on a terminal, and plain lines anywhere else."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator

from elasticdl.client.wording import figures, fraction, position
from elasticdl.job.status import Event, Status, format_metrics

PLAIN_SECS = 5.0
REASON_SECS = 1.0  # a wait shorter than this is not worth a line

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STYLES = {"lost": "yellow", "damage": "red", "launcher": "red", "evaluation": "bold"}


def printable(text: str) -> str:
    """Names and cells come from users' files, and must not steer the terminal."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class Display:
    """Shows nothing."""

    def say(self, text: str) -> None: ...

    def show(self, status: Status) -> None: ...


class PlainDisplay(Display):
    def __init__(self) -> None:
        self._last_event = 0
        self._printed_at = self._reason_since = time.monotonic()
        self._reason: str | None = None
        self._is_reason_printed = False

    def say(self, text: str) -> None:
        say(text)

    def show(self, status: Status) -> None:
        for event in self._news(status):
            self.say(event.text)
        now = time.monotonic()
        if status.reason != self._reason:
            self._reason, self._reason_since, self._is_reason_printed = status.reason, now, False
        if status.ended:
            return
        is_new_wait = status.reason and not self._is_reason_printed
        if is_new_wait and now - self._reason_since >= REASON_SECS:
            self._is_reason_printed = True
            self.say(f"... {status.reason}")
        if status.records_per_second and now - self._printed_at >= PLAIN_SECS:
            self._printed_at = now
            self.say(f"{position(status)}  {fraction(status):.0%}  {figures(status)}")

    def _news(self, status: Status) -> list[Event]:
        news = [
            event
            for event in status.events
            if event.run == status.run and event.number > self._last_event
        ]
        self._last_event = news[-1].number if news else self._last_event
        return news


class LiveDisplay(PlainDisplay):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__()
        self.live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)

    def say(self, text: str, style: str | None = None) -> None:
        self.live.console.print(
            printable(text), style=style, markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def show(self, status: Status) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        for event in self._news(status):
            self.say(event.text, _STYLES.get(event.kind))
        lines: list[Table | Text] = []
        if status.records_total and not status.ended:
            bar = Table.grid(padding=(0, 2))
            done = fraction(status)
            bar.add_row(Text(position(status), "bold"), ProgressBar(1, done, 40), f"{done:.0%}")
            lines += [bar, Text(figures(status))]
            lines += [Text(printable(format_metrics(status.metrics)))] if status.metrics else []
        if status.reason and not status.ended:
            lines.append(Text(printable(f"... {status.reason}"), "dim"))
        self.live.update(Group(*lines), refresh=True)


@contextlib.contextmanager
def open_display(*, quiet: bool) -> Iterator[Display]:
    if quiet:
        yield Display()
    elif sys.stderr.isatty():
        display = LiveDisplay()
        with display.live:
            yield display
    else:
        yield PlainDisplay()
