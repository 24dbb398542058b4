import sys

import pytest

from minifw.system import cores

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there the system counts the cores")


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000", "c/cpu.max": "1 100000"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "4000", "cpu/cpu.cfs_period_us": "1000"}, 4),
        ("1:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "5000\n", "cpu/a/cpu.cfs_period_us": "1000\n"}, 5),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 16),
        ("0::/", {"cpu.max": "100 0"}, 16),
        (None, {}, 16),
    ],
)
def test_a_cpu_quota_limits_the_cores(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (paths | {"proc/self/cgroup": groups} if groups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.available_cores(tmp_path) == expected


@pytest.mark.parametrize(("mask", "expected"), [(range(8), 4), ([0, 1, 2], 3), ([0, 4, 1], 2), ([0, 4, 9], 2)])
def test_the_hyperthreads_of_a_core_count_once(mask, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: set(mask), raising=False)
    for number in range(8):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{number}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{number % 4},{number % 4 + 4}\n")
    assert (cores.available_cores(tmp_path), cores.available_processors(tmp_path)) == (expected, len(mask))
