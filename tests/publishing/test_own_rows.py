import kit
from kit.runs.files import write_json
from tests.hub.scripted_run import text_run


def test_rows_of_the_users_table_are_published_only_when_asked_for(tmp_path, capsys):
    run = kit.Run(text_run(tmp_path / "run"))
    for name in ("base", "grpo"):
        path = run.path / "episodes" / f"{name}.json"
        episodes = [e | {"question": "Quince", "answer": "Quince"} for e in run.episodes(name)]
        for turn in (turn for episode in episodes for turn in episode["turns"]):
            turn |= {"prompt": "Quince", "reply": "Quince"}
        write_json(path, episodes)

    def showing(**options):
        files = (path for path in kit.publish(run, **options).folder.rglob("*") if path.is_file())
        return [path.name for path in files if b"Quince" in path.read_bytes()]

    assert "index.html" in showing(rows=True)
    assert showing() == [] and "pass rows=True" in capsys.readouterr().out
