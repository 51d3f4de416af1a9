from ampify.cli import console


def test_a_log_shows_the_progress_of_long_work_only(capsys, monkeypatch):
    monkeypatch.setattr(console.console, "quiet", False)
    with console.terminal_progress(logs=True).task("Ranking", 9) as advance:
        advance(status="soon")
        monkeypatch.setattr(console, "_LINE_SECONDS", 0)
        advance(status="late")
    assert capsys.readouterr().err == "Ranking, 2/9: late\n"
