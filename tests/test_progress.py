import time

import nbformat
from nbclient import NotebookClient

from kit.display import waiting
from kit.progress import Bar

CELLS = [
    "%load_ext kit.notebook.setup\nimport time\nfrom kit import display, progress",
    """
for step in (bar := progress.Bar(range(3), desc="<b>Counting", mininterval=0)):
    time.sleep(0.01)
    if step == 1:
        bar.line.output = None  # leaves this state on the page
""",
    "from tqdm.auto import tqdm\nfor _ in tqdm(range(2), desc='A library', disable=None): pass",
    "with display.waiting('Quick', 5): pass\nwith display.waiting('Slow', 90): time.sleep(1.3)",
]


def test_a_notebook_shows_the_time_left_and_saves_no_widget():
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook).execute()
    counting, library, waited = ([out.data for out in cell.outputs] for cell in notebook.cells[1:])
    running, ended = (output["text/html"] for output in counting)
    assert '<progress value="0.333">' in running and "&lt;b&gt;Counting: 1 of 3" in running
    assert " left" in running and "3 of 3, in 00:0" in ended and "<progress" not in ended
    assert [output["text/plain"][:17] for output in library] == ["A library: 2 of 2"]
    assert [output["text/plain"][:6] for output in waited] == ["Slow: "]
    assert "widgets" not in notebook.metadata


def test_a_terminal_gets_progress_on_standard_error(capsys):
    assert list(Bar(range(2), desc="Counting")) == [0, 1]
    with waiting("Loading", 90):
        time.sleep(1.3)
    printed = capsys.readouterr()
    assert "2/2" in printed.err and not printed.out
    assert "Loading, which should take about 1 min 30 s." in printed.err
