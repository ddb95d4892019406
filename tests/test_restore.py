import pytest

import kit
from kit import restore
from kit.hardware import Hardware
from kit.model import load
from kit.runs import record

T4, L4 = Hardware("T4", 15, (7, 5)), Hardware("L4", 22, (8, 9))


@pytest.mark.parametrize(
    ("saved", "machine", "given", "expected"),
    [
        ("fp32", T4, None, "fp32"),
        ("fp16", L4, None, "fp16"),
        ("bf16", T4, None, None),
        ("fp16", T4, "fp32", "fp32"),
    ],
)
def test_a_run_keeps_its_back_end_and_any_precision_that_the_machine_has(
    tmp_path, monkeypatch, saved, machine, given, expected
):
    environment = record.Environment(backend="transformers", precision=saved)
    model = record.ModelRecord(name="some/model", lora_rank=4)
    record.write(tmp_path, record.RunRecord(model=model, environment=environment))
    monkeypatch.setattr(restore, "detect", lambda: machine)
    monkeypatch.setattr(load, "load_model", lambda name, **loading: loading)
    loading = restore.load_as_before(kit.Run(tmp_path), backend=None, precision=given)
    assert (loading["backend"], loading["lora_rank"]) == ("transformers", 4)
    assert loading.get("precision") == expected
