import io
import itertools
import sys

import pytest

from moco_nb import progress as module


@pytest.mark.parametrize(
    ("seconds_each", "is_terminal", "shows"),
    [(1, True, True), (0.1, True, False), (1, False, False)],
)
def test_only_long_work_that_someone_watches_shows_a_bar(
    monkeypatch, seconds_each, is_terminal, shows
):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(module, "monotonic", itertools.count(0, seconds_each).__next__)
    assert list(module.progress("abcde", "Calibrating")) == list("abcde")
    printed = stream.getvalue()
    assert ("Calibrating" in printed and "3/5" in printed) if shows else printed == ""
