import os
import shutil
import subprocess
import sys

import lmdb
import pytest

from retrieval import InputError
from retrieval.index import environment
from retrieval.index.environment import CorruptDatabaseError, open_environment


def test_handles_share_one_environment_until_the_last_closes(tmp_path):
    first = open_environment(tmp_path / "data")
    (tmp_path / "link").symlink_to(tmp_path / "data")
    with open_environment(tmp_path / "link") as second:
        assert second.env is first.env
        first.close()
        first.close()
        with second.env.begin() as txn:
            assert txn.get(b"key") is None
    with pytest.raises(lmdb.Error):
        second.env.begin()


def test_commits_are_durable_and_files_are_private(tmp_path):
    with open_environment(tmp_path / "data") as handle:
        flags = handle.env.flags()
    assert (flags["sync"], flags["metasync"], flags["writemap"]) == (True, True, False)
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_recreated_directory_is_a_new_environment(tmp_path):
    with open_environment(tmp_path / "data") as old:
        shutil.rmtree(tmp_path / "data")
        with open_environment(tmp_path / "data") as new:
            assert new.env is not old.env


def test_a_forked_child_may_not_use_its_parents_handle(tmp_path, monkeypatch):
    with open_environment(tmp_path):
        monkeypatch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(InputError, match="use spawn"):
            open_environment(tmp_path)


def test_file_at_directory_path_is_refused(tmp_path):
    (tmp_path / "data").touch()
    with pytest.raises(InputError, match="cannot open the database"):
        open_environment(tmp_path / "data")


def test_a_network_filesystem_is_refused_but_not_a_local_disk_below_it(tmp_path, monkeypatch):
    share = f"{tmp_path.resolve()}/my\\040share"
    (tmp_path / "mounts").write_text(f"nas:/x {share} nfs4 rw\n/dev/sdb {share}/local ext4 rw\n")
    monkeypatch.setattr(environment, "MOUNTS", tmp_path / "mounts")
    with pytest.raises(InputError, match=r"network filesystem \(nfs4\).*local disk"):
        open_environment(tmp_path / "my share" / "data")
    open_environment(tmp_path / "my share" / "local" / "data").close()


def test_duplicate_pid_is_refused_and_killed_reader_is_cleared(tmp_path, monkeypatch):
    script = """if True:
        import sys
        from retrieval.index.environment import open_environment
        hold = open_environment(sys.argv[1])
        txn = hold.env.begin()
        print(flush=True)
        input()
    """
    command, pipe = [sys.executable, "-c", script, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as other:
        other.stdout.readline()
        with monkeypatch.context() as patch, pytest.raises(InputError, match="another container"):
            patch.setattr(os, "getpid", lambda: other.pid)
            open_environment(tmp_path)
        with subprocess.Popen(command, stdin=pipe, stdout=pipe) as killed:
            killed.stdout.readline()
            killed.kill()
        with open_environment(tmp_path) as handle:
            readers = [line.split()[0] for line in handle.env.readers().splitlines()[1:]]
        other.kill()
    assert readers == [str(other.pid)]


@pytest.mark.parametrize("cut_bytes", [100, 4096, 700 * 4096, 1460 * 4096])
def test_truncated_file_is_refused_and_unchanged(tmp_path, cut_bytes):
    with open_environment(tmp_path) as handle, handle.env.begin(write=True) as txn:
        for number in range(20):
            txn.put(bytes([number]), bytes(300_000))
    file = tmp_path / "data.mdb"
    os.truncate(file, size := file.stat().st_size - cut_bytes)
    with pytest.raises(CorruptDatabaseError, match="cut short"):
        open_environment(tmp_path)
    assert file.stat().st_size == size


def test_file_that_lacks_only_free_pages_is_valid(tmp_path):
    with open_environment(tmp_path) as handle:
        for _ in range(5):  # only with a list of free pages does LMDB leave any unwritten
            with handle.env.begin(write=True) as txn:
                txn.put(b"kept", bytes(100))
        with handle.env.begin(write=True) as txn:
            txn.put(b"passing", bytes(1_000_000))
            txn.delete(b"passing")
        size = (handle.env.info()["last_pgno"] + 1) * handle.env.stat()["psize"]
    assert (tmp_path / "data.mdb").stat().st_size < size
    with open_environment(tmp_path) as handle, handle.env.begin() as txn:
        assert txn.get(b"kept") == bytes(100)
    assert (tmp_path / "data.mdb").stat().st_size == size
