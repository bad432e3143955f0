"""The disk cache never returns what it was not given, and never makes a compile fail."""

import errno
import itertools
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from support.native_programs import run_script
from tensorweld.errors import ArgumentError
from tensorweld.runtime import cache_folder
from tensorweld.runtime.cache import ArrayCache, ObjectCache
from tensorweld.runtime.cache_folder import Section

ARRAYS = {
    "words": np.arange(12, dtype=">u4").reshape(3, 4).T,
    "scale": np.array(1.5, ml_dtypes.bfloat16),
    "none": np.zeros((0, 3), np.float32),
}
DAMAGES = [
    lambda path: path.write_bytes(b""),
    lambda path: path.write_bytes(b"abc"),
    lambda path: path.write_bytes(path.read_bytes()[:-1]),
    lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!"),
    lambda path: path.write_bytes(b"!" + path.read_bytes()[1:]),
    lambda path: path.write_bytes(bytes(path.stat().st_size)),
    lambda path: path.chmod(0o666),
    lambda path: (path.unlink(), os.mkfifo(path)),
]


@pytest.fixture
def cache(tmp_path):
    return ObjectCache(tmp_path / "cache" / "objects", capacity=256 * 1000)


@pytest.fixture
def arrays(tmp_path):
    return ArrayCache(tmp_path / "cache" / "arrays", capacity=2500)


def files(cache):
    return [path for path in cache.folder.rglob("*") if path.is_file()]


def is_hit(arrays, key, contents=ARRAYS):
    made = []
    found = arrays.mapped(key, lambda: made.append(key) or contents.items())
    assert {k: (x.shape, x.tolist()) for k, x in found.items()} == {
        k: (x.shape, x.tolist()) for k, x in contents.items()
    }
    return not made


def test_an_entry_comes_back_and_is_private_under_any_umask(cache):
    assert cache.get("key") is None
    before = os.umask(0)
    try:
        cache.put("key", b"code")
    finally:
        os.umask(before)
    assert cache.get("key") == b"code"
    root = cache.folder.parent
    assert all(path.stat().st_mode & 0o077 == 0 for path in [root, *root.rglob("*")])


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_or_untrusted_entry_is_a_miss_and_is_replaced(cache, arrays, damage):
    cache.put("key", b"code")
    damage(*files(cache))
    assert cache.get("key") is None
    cache.put("key", b"code")
    assert cache.get("key") == b"code"

    assert not is_hit(arrays, "key")
    damage(*files(arrays))
    assert [is_hit(arrays, "key"), is_hit(arrays, "key")] == [False, True]


def test_an_entry_under_another_name_is_a_miss(cache):
    for key in "ab":
        cache.put(key, key.encode())
    os.replace(*files(cache))
    assert [cache.get("a"), cache.get("b")] == [None, None]


def test_the_least_recently_used_entry_goes_first(cache):
    shard = cache._path("0").parent
    neighbours = (key for key in map(str, itertools.count()) if cache._path(key).parent == shard)
    keys = list(itertools.islice(neighbours, 3))
    for age, key in enumerate(keys[:2]):
        cache.put(key, bytes(400))
        os.utime(cache._path(key), (age, age))
    cache.get(keys[0])
    cache.put(keys[2], bytes(400))
    assert [cache.get(key) is not None for key in keys] == [True, False, True]


def test_arrays_are_mapped_and_outlive_their_entry(arrays):
    found = arrays.mapped("key", ARRAYS.items)
    assert not any(x.flags.writeable or x.flags.owndata for x in found.values())
    assert found["words"].ctypes.data % 64 == found["scale"].ctypes.data % 64 == 0
    files(arrays)[0].unlink()
    assert found["words"].tolist() == ARRAYS["words"].tolist()
    assert found["scale"].dtype == ml_dtypes.bfloat16


def test_arrays_are_bounded_and_the_least_recently_used_go_first(arrays):
    kilobyte, too_large = {"x": np.ones(1000, np.uint8)}, {"x": np.ones(3000, np.uint8)}
    for key in "ab":
        is_hit(arrays, key, kilobyte)
    for path in files(arrays):
        os.utime(path, (0, 0))
    assert [is_hit(arrays, key, kilobyte) for key in "ac"] == [True, False]
    assert [is_hit(arrays, "d", too_large) for _ in range(2)] == [False, False]
    assert [is_hit(arrays, key, kilobyte) for key in "acb"] == [True, True, False]


def test_a_folder_that_cannot_be_made_is_an_empty_cache(cache, arrays):
    cache.folder.parent.touch()
    cache.put("key", b"code")
    assert cache.get("key") is None
    assert not is_hit(arrays, "key")


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_keeps_its_entries_and_gains_nothing(
    cache, arrays, monkeypatch, number
):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    cache.put("old", b"code")
    for name in ("replace", "utime"):
        monkeypatch.setattr(os, name, fail)
    cache.put("new", b"code")
    assert not is_hit(arrays, "new")
    assert [cache.get("old"), len(files(cache)), files(arrays)] == [b"code", 1, []]


def test_a_disk_that_fills_in_mid_write(tmp_path):
    script = """
        import resource, numpy as np
        from tensorweld.runtime.cache import ArrayCache, ObjectCache
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        ObjectCache.default().put("key", bytes(6000))
        print(ArrayCache.default().mapped("key", {"x": np.ones(9000)}.items)["x"].sum())"""
    assert run_script(script, TENSORWELD_CACHE_DIR=str(tmp_path)) == "9000.0\n"
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_draft_is_spared_while_its_writer_lives_and_removed_once_it_is_killed(arrays):
    script = f"""if True:
        import pathlib, sys, numpy as np
        from tensorweld.runtime.cache import ArrayCache
        def make():
            yield "x", np.ones(9000)
            print(flush=True)
            sys.stdin.read()
        ArrayCache(pathlib.Path({str(arrays.folder)!r}), 10**6).mapped("key", make)"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as writer:
        writer.stdout.readline()
        assert not is_hit(arrays, "key")
        assert len(files(arrays)) == 2
        writer.kill()
    assert [is_hit(arrays, "key"), is_hit(arrays, "other")] == [True, False]
    assert not list(arrays.folder.glob("draft*"))


@pytest.mark.parametrize("mode", [0o775, 0o1777])
@pytest.mark.parametrize("folder", ["cache", "cache/objects"])
def test_a_folder_that_others_can_write_is_refused(cache, tmp_path, folder, mode):
    cache.put("old", b"code")
    (tmp_path / folder).chmod(mode)
    with pytest.warns(RuntimeWarning, match=f"other users can write to .*{folder}"):
        cache.put("new", b"code")
        assert cache.get("old") is None
    assert len(files(cache)) == 1


def test_the_default_folder_is_made_private_instead(cache, monkeypatch):
    monkeypatch.setattr(cache_folder, "_default_root", lambda: str(cache.folder.parent))
    cache.put("key", b"code")
    cache.folder.parent.chmod(0o775)
    assert cache.get("key") == b"code"
    assert cache.folder.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("size, total", [("", 16 << 30), ("1.5 GiB", 3 << 29), ("0", 0)])
def test_the_sections_share_one_size(monkeypatch, size, total):
    monkeypatch.setenv("TENSORWELD_CACHE_SIZE", size)
    assert sum(section.capacity for section in Section) == total


def test_a_bad_size_is_named(monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_SIZE", "large")
    with pytest.raises(ArgumentError, match="TENSORWELD_CACHE_SIZE"):
        ObjectCache.default()
