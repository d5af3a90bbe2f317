"""The thread count of `map_in_threads` follows the cores and the available memory."""

import threading

import pytest

from mglia_monai.runtime import memory, process

GIB = 2**30


@pytest.mark.parametrize(
    ("cpu_count", "available_gib", "local_world_size", "expected_count"),
    [(16, 128, 1, 16), (16, 11, 1, 5), (16, 128, 4, 4), (16, 1, 1, 1)],
)
def test_thread_count_is_limited_by_cores_and_memory(
    monkeypatch, cpu_count, available_gib, local_world_size, expected_count
):
    monkeypatch.setattr(process.joblib, "cpu_count", lambda: cpu_count)
    monkeypatch.setattr(process, "get_available_memory_bytes", lambda: available_gib * GIB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_world_size))
    barrier = threading.Barrier(expected_count, timeout=30)
    thread_ids = set()

    def negate_number(number):
        thread_ids.add(threading.get_ident())
        barrier.wait()
        return -number

    assert process.map_in_threads(negate_number, range(80)) == [-number for number in range(80)]
    assert len(thread_ids) == expected_count


@pytest.mark.parametrize(
    ("files", "expected_gib"),
    [
        ({}, 64),
        ({"cgroup": "0::/job/step", "job/step/memory.max": "max"}, 64),
        ({"cgroup": "0::/job/step", "job/memory.max": 8 * GIB, "job/memory.stat": f"anon {GIB}\nfile {5 * GIB}"}, 7),
        (
            {
                "cgroup": "5:cpu:/other\n4:memory:/job",
                "memory/job/memory.limit_in_bytes": 6 * GIB,
                "memory/job/memory.stat": f"total_rss {2 * GIB}",
            },
            4,
        ),
    ],
    ids=["no cgroup", "no limit", "cgroup v2 parent", "cgroup v1"],
)
def test_available_memory_respects_cgroup_limit(tmp_path, monkeypatch, files, expected_gib):
    for name, content in {"meminfo": f"MemTotal: {2**27} kB\nMemAvailable:   {2**26} kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_MEMINFO_PATH", tmp_path / "meminfo")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_available_memory_bytes() == expected_gib * GIB
