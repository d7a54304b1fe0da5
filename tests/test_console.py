import sys

from sslvit.runtime import console


def test_plain_lines_give_an_eta_that_ignores_a_slow_start(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: clock[0])
    with console.Progress("Work", 100, done=50) as progress:
        for seconds in [60] + [1] * 49:
            clock[0] += seconds
            progress.advance(1)
    lines = capsys.readouterr().out.splitlines()
    assert lines[1:] == [
        "Work 66%  ETA 0:00:34",
        "Work 81%  ETA 0:00:19",
        "Work 96%  ETA 0:00:04",
        "Work 100%  took 0:01:49",
    ]


def test_a_terminal_gets_a_bar_and_notes_stay_text(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with console.Progress("Work", 2) as progress:
        progress.note = "[/bold]"
        progress.advance(1)
    shown = capsys.readouterr().out
    assert "━" in shown
    assert "[/bold]  ETA" in shown
