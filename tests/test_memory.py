"""The limits of containers and schedulers, from planted control groups."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from vitpe_interp import memory

GB, CPU = 10**9, torch.device("cpu")


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Writes files into a machine that has 100 GB available."""
    monkeypatch.setattr(memory, "_ROOT", tmp_path, raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))

    def write(folder, files):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / folder / name).write_text(f"{content}\n")

    return write


def v2(limit, used, **stat):
    lines = "\n".join(f"{key} {value}" for key, value in {"anon": 1, **stat}.items())
    return {"memory.max": limit, "memory.current": used, "memory.stat": lines}


def test_the_tightest_ancestor_decides_and_other_jobs_do_not(plant):
    plant("proc/self", {"cgroup": "0::/slurm/job_1/step_0"})
    plant("sys/fs/cgroup/slurm", v2(50 * GB, 10 * GB))
    plant("sys/fs/cgroup/slurm/job_1", v2(8 * GB, 3 * GB))
    plant("sys/fs/cgroup/slurm/job_1/step_0", v2("max", 2 * GB))
    plant("sys/fs/cgroup/slurm/job_2", v2(GB, GB))
    memory.require_memory(5 * GB, CPU, "This cache", "")
    with pytest.raises(MemoryError, match=r"needs 6\.0 GB, and cpu has 5\.0 GB free"):
        memory.require_memory(6 * GB, CPU, "This cache", "")


def test_page_cache_is_free_and_shared_memory_is_not(plant):
    plant("proc/self", {"cgroup": "0::/"})
    cached = {"active_file": GB, "inactive_file": 2 * GB, "shmem": 4 * GB, "file": 7 * GB}
    plant("sys/fs/cgroup", v2(8 * GB, 8 * GB, **cached))
    assert memory.free_bytes(CPU) == 3 * GB


@pytest.mark.parametrize("folder", ["docker/abc", ""])  # a container sees its group as the root
def test_version_1(plant, folder):
    plant("proc/self", {"cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/"})
    stat = f"inactive_file 7\ntotal_inactive_file {GB}\ntotal_active_file {GB}"
    sizes = {"memory.limit_in_bytes": 8 * GB, "memory.usage_in_bytes": 7 * GB}
    plant(f"sys/fs/cgroup/memory/{folder}", sizes | {"memory.stat": stat})
    assert memory.free_bytes(CPU) == 3 * GB


def test_with_no_tighter_limit_the_machine_decides(plant):
    assert memory.free_bytes(CPU) == 100 * GB  # not Linux
    plant("proc/self", {"cgroup": "0::/job"})
    plant("sys/fs/cgroup/job", v2(500 * GB, GB))
    assert memory.free_bytes(CPU) == 100 * GB
