"""Everything that the commands print. Text from a model passes through `printable` here."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO, TypeVar

import click

from ampify.core.ir.listing import printable
from ampify.core.progress import Advance, Progress

Command = TypeVar("Command", bound=Callable[..., Any])

# Shorter work draws no bar, and does not pay for importing rich.
_BAR_DELAY_SECONDS = 0.25
_LINE_SECONDS = 10


@dataclass
class Console:
    json: bool = False
    quiet: bool = False

    def line(self, text: str = "", **style: Any) -> None:
        """A line of the result for people. `style` is as for `click.style`."""
        if not (self.json or self.quiet):
            _write(sys.stdout, text, style)

    def aside(self, text: str) -> None:
        """A line of the result, where standard output belongs to another program."""
        if not (self.json or self.quiet):
            _write(sys.stderr, text, {})

    def fields(self, rows: Iterable[tuple[str, str]]) -> None:
        self.table([(f"{label}:" if label else "", value) for label, value in rows])

    def table(self, rows: Sequence[Sequence[object]], header: Sequence[str] = ()) -> None:
        cells = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for position, row in enumerate(cells):
            text = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
            style = {"dim": True} if header and position == 0 else {}
            self.line(f"  {text.rstrip()}", **style)


console = Console()


def _write(stream: TextIO, text: str, style: dict[str, Any]) -> None:
    text = printable(text)
    if style and stream.isatty() and not os.environ.get("NO_COLOR"):
        text = click.style(text, **style)
        if sys.platform == "win32":
            import colorama

            # It has the console follow escape codes, or turns them into calls for an old one.
            stream = colorama.AnsiToWin32(stream).stream
    encoding = stream.encoding or "utf-8"
    _put(stream, f"{text}\n".encode(encoding, "backslashreplace").decode(encoding))


def _put(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError as failure:
        # Windows reports a closed pipe as an invalid argument.
        if failure.errno not in (errno.EPIPE, errno.EINVAL):
            raise
        # The reader has seen enough, as `head` does. The exit code must still be the command's.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_json(document: Mapping[str, object]) -> None:
    from ampify.core.report.document import json_text

    _put(sys.stdout, json_text(document))


def warn(warnings: Iterable[str]) -> None:
    for text in warnings:
        _write(sys.stderr, f"warning: {text}", {"fg": "yellow"})


def error(cause: str, remedy: str = "") -> None:
    _write(sys.stderr, f"error: {cause}", {"fg": "red"})
    for line in remedy.splitlines():
        _write(sys.stderr, line, {})


def finish(failures: Sequence[str]) -> None:
    """Reports the checks that failed, and exits with 1 if there are any."""
    shown = 10
    for failure in failures[:shown]:
        error(failure)
    if len(failures) > shown:
        error(f"and {len(failures) - shown} more; --json lists them all")
    if failures:
        raise click.exceptions.Exit(1)


def common_options(command: Command) -> Command:
    """Adds --json and --quiet, which set `console` and are not passed to the command."""

    def remember(context: click.Context, option: click.Parameter, value: bool) -> None:
        setattr(console, str(option.name), value)

    shared: dict[str, Any] = {"is_flag": True, "is_eager": True, "expose_value": False}
    quiet = "Print only warnings and errors."
    json = "Print one JSON document on standard output."
    command = click.option("-q", "--quiet", callback=remember, help=quiet, **shared)(command)
    return click.option("--json", callback=remember, help=json, **shared)(command)


class _Bars(Progress):
    @contextmanager
    def task(self, title: str, total: int | None = None) -> Iterator[Advance]:
        import threading

        done, note, finished = 0, "", threading.Event()

        def advance(amount: int = 1, /, status: str = "") -> None:
            nonlocal done, note
            done, note = done + amount, status or note

        def draw() -> None:
            if finished.wait(_BAR_DELAY_SECONDS):
                return
            with _rich_bar() as bar:
                task = bar.add_task(printable(title), total=total, status="")
                while not finished.wait(0.1):
                    bar.update(task, completed=done, status=printable(note), refresh=True)

        painter = threading.Thread(target=draw, daemon=True)
        painter.start()
        try:
            yield advance
        finally:
            finished.set()
            painter.join()


def _rich_bar() -> Any:
    from rich import progress
    from rich.console import Console as Terminal

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=Terminal(stderr=True),
        auto_refresh=False,
        transient=True,
    )


class _Lines(Progress):
    """For a log, where a bar cannot be redrawn. Only work that tells its status shows."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    @contextmanager
    def task(self, title: str, total: int | None = None) -> Iterator[Advance]:
        done = 0

        def advance(amount: int = 1, /, status: str = "") -> None:
            nonlocal done
            done += amount
            if status and time.monotonic() - self._last >= _LINE_SECONDS:
                self._last = time.monotonic()
                _write(sys.stderr, f"{title}, {done}{f'/{total}' if total else ''}: {status}", {})

        yield advance


def terminal_progress(logs: bool = False) -> Progress:
    if console.quiet:
        return Progress()
    return _Bars() if sys.stderr.isatty() else _Lines() if logs else Progress()


def labelled(label: str, lines: Sequence[str], total: int = 0) -> list[tuple[str, str]]:
    """Rows for `Console.fields` under one label. `total` counts the lines left out too."""
    more = [f"and {total - len(lines)} more; --json lists them all"] if total > len(lines) else []
    return [("" if position else label, line) for position, line in enumerate([*lines, *more])]
