import subprocess
import sys
from pathlib import Path


def test_a_whole_run_keeps_its_tensors_on_the_device(tiny_model, tmp_path):
    def run(folder, *plant):
        command = [
            sys.executable,
            "-m",
            "tests.second_device",
            tiny_model,
            tmp_path / folder,
            *plant,
        ]
        return subprocess.run(
            command, cwd=Path(__file__).parents[2], capture_output=True, text=True
        )

    done = run("run")
    assert done.stdout.endswith("fast engine [1, 2, 3]\n"), done.stderr[-3000:]
    assert "tensors on two devices" in run("planted", "plant").stderr
