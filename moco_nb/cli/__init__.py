"""The moco-nb command, which %moco shares."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from moco_nb.cli.arguments import parse
from moco_nb.errors import MocoError, UsageError


def _is_stdout(path: str) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno()))
    except OSError:
        return False


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Gives 0, or 1 for a failed conversion or check, or 2 for a wrong argument."""
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        from moco_nb.cli.commands import run  # It is imported late, so that --help needs no numpy.

        # With `-o /dev/stdout` the messages must not be mixed into the file.
        messages = sys.stderr if _is_stdout(vars(arguments).get("out", "")) else sys.stdout
        outcome = run(arguments)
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
