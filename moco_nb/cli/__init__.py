"""The moco-nb command, which %moco shares."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple

from moco_nb.cli.arguments import parser
from moco_nb.errors import MocoError, UsageError


class Outcome(NamedTuple):
    """What a command gives to the terminal or to %moco."""

    value: Any
    """The Graph, Model, Result, Report or list, for a notebook to show."""
    text: str
    """What a terminal prints."""
    ok: bool = True


def execute(argv: Sequence[str]) -> Outcome:
    """Runs a command, without printing its outcome."""
    return _run(_parse(argv))


def _parse(argv: Sequence[str]) -> Namespace:
    if any("\0" in word for word in argv):  # %moco can pass one, though no shell can.
        raise UsageError("An argument holds a NUL character.")
    return parser().parse_args(argv)


def _run(arguments: Namespace) -> Outcome:
    from moco_nb.cli import commands  # It is imported late, so that --help needs no numpy.

    outcome: Outcome = getattr(commands, arguments.command)(arguments)
    return outcome


def _writes_to_stdout(arguments: Namespace) -> bool:
    """With `-o /dev/stdout` the messages must not be mixed into the file."""
    try:
        destination = os.stat(getattr(arguments, "destination", None) or "")
        return os.path.samestat(destination, os.fstat(sys.stdout.fileno()))
    except OSError:
        return False


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Gives 0, or 1 for a failed conversion or check, or 2 for a wrong argument."""
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        messages = sys.stderr if _writes_to_stdout(arguments) else sys.stdout
        outcome = _run(arguments)
        print(outcome.text, file=messages, flush=True)
    except MocoError as error:
        print(f"moco-nb: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. This keeps the flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return 0 if outcome.ok else 1
