from kit.runs.files import write_json


def update(run, **entries):
    """Replace some of the parts of a run's run.json."""
    write_json(run.path / "run.json", run.info | entries)
