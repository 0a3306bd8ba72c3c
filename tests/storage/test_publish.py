import pytest

from marula.errors import StorageError, UsageError
from marula.storage.publish import publish
from tests.folders import contents, write


def test_existing_output_stays_until_the_new_one_is_whole(tmp_path):
    target = write(tmp_path / "out", {"old": b"1"})
    with pytest.raises(UsageError, match="--force"), publish(target):
        pass
    with pytest.raises(ZeroDivisionError), publish(target, force=True) as path:
        write(path, {"half": b"2"})
        raise ZeroDivisionError
    assert contents(tmp_path) == {"out/old": b"1"}
    with publish(target, force=True) as path:
        write(path, {"new": b"3"})
        assert contents(target) == {"old": b"1"}
    assert contents(tmp_path) == {"out/new": b"3"}


def test_output_that_appears_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(UsageError, match="exists"), publish(tmp_path / "out") as path:
        path.write_bytes(b"mine")
        write(tmp_path, {"out": b"theirs"})
    assert contents(tmp_path) == {"out": b"theirs"}


def test_what_a_killed_run_left_is_removed_and_a_live_one_is_respected(tmp_path):
    write(tmp_path, {".out.partial/out/half": b"1"})
    with publish(tmp_path / "out") as path:
        write(path, {"whole": b"2"})
        with pytest.raises(UsageError, match="another process"), publish(tmp_path / "out"):
            pass
    assert contents(tmp_path) == {"out/whole": b"2"}


@pytest.mark.parametrize("target", [".", "..", "../models", "../repository"])
def test_force_never_replaces_an_input_a_repository_or_the_working_folder(tmp_path, monkeypatch, target):
    files = {"work/notes": b"1", "models/a/config.json": b"2", "repository/.git/HEAD": b"3"}
    monkeypatch.chdir(write(tmp_path, files) / "work")
    inputs = [tmp_path / "models" / "a"]
    with pytest.raises(UsageError), publish(tmp_path / "work" / target, True, inputs=inputs) as path:
        path.mkdir()
    assert contents(tmp_path) == files


def test_output_that_cannot_fit_or_be_written_is_explained(tmp_path):
    with pytest.raises(StorageError, match="Free some space"), publish(tmp_path / "out", size=1 << 60):
        pass
    write(tmp_path, {"file": b""})
    with pytest.raises(StorageError, match="cannot store out"), publish(tmp_path / "file" / "out"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
