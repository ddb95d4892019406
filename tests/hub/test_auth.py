import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import get_token, snapshot_download

from kit.hub.auth import sign_in
from kit.hub.errors import explained
from kit.types import KitError


def test_the_real_client_round_trips_a_folder_with_a_large_file(hub, tmp_path):
    api = sign_in("test").api
    (tmp_path / "a").mkdir()
    files = {"a/w.safetensors": b"\0" * 999, "README.md": b"---\nsdk: static\n---\n"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    api.create_repo("tester/page", repo_type="space", space_sdk="static", private=True)
    api.upload_folder(
        repo_id="tester/page", repo_type="space", folder_path=tmp_path, delete_patterns="*"
    )
    back = Path(snapshot_download("tester/page", repo_type="space"))
    assert {name: (back / name).read_bytes() for name in files} == files
    assert not (back / "index.html").exists()
    assert len(hub.repo("tester/page", "space").large) == 1


def test_the_login_serves_when_the_environment_has_no_token(hub):
    hub.sign_out()
    with pytest.raises(KitError, match=r"needed to mirror.*HF_TOKEN"):
        sign_in("mirror")
    (hub.home / "token").write_text(hub.token + "\n")
    account = sign_in("mirror")
    assert account.repo_id("run") == "tester/run"
    assert hub.token not in repr(account)


def test_a_colab_secret_is_seen_once_added_or_corrected_and_outlasts_the_tab(hub, monkeypatch):
    vault = {}
    colab = SimpleNamespace(userdata=SimpleNamespace(get=vault.__getitem__))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    monkeypatch.setitem(sys.modules, "google.colab.userdata", colab.userdata)
    monkeypatch.setattr("kit.secrets._from_colab", set())
    hub.sign_out()
    with pytest.raises(KitError, match="none is set"):
        sign_in("mirror")
    vault["HF_TOKEN"] = hub.read_token
    with pytest.raises(KitError, match="only read"):
        sign_in("mirror")
    vault["HF_TOKEN"] = hub.token + "\n"
    assert sign_in("mirror").name == hub.user
    vault.clear()
    assert sign_in("mirror").api.token == get_token() == hub.token


@pytest.mark.parametrize(
    ("token", "cause"), [("hf_wrong", "401"), (None, "only read"), ("hf_é", "characters")]
)
def test_an_unfit_token_is_refused_and_not_shown(hub, monkeypatch, token, cause):
    token = token or hub.read_token
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(KitError, match=cause) as refusal:
        sign_in("mirror")
    assert token not in str(refusal.value)


def test_an_outage_a_bad_name_and_another_owner_are_explained(hub):
    hub.outage = True
    with pytest.raises(KitError, match="can't be reached"):
        sign_in("mirror")
    hub.outage = False
    account = sign_in("mirror")
    with pytest.raises(KitError, match="isn't a Hub repo name"):
        account.repo_id("my run")
    with pytest.raises(KitError, match=r"Can't make it: .*403"), explained("make it"):
        account.api.create_repo("other/run")
