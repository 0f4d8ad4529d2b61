"""Free memory and peaks on the host."""

import multiprocessing
import resource

import psutil
import pytest

from admission.headroom import HostProbe
from admission.headroom.host import own_cgroups

MIB = 1 << 20
VERSION_2 = "0::/pod/engine", "", "memory.max", "memory.current", "max"
VERSION_1 = (
    "4:memory:/pod/engine",
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    1 << 62,
)
OWN_PAGES = "anon 550\ninactive_file 50\nactive_file 100\n"
ALL_PAGES = "inactive_file 1\ntotal_inactive_file 50\ntotal_active_file 100\n"


@pytest.mark.parametrize(
    ("version", "stat", "free_bytes"),
    [(VERSION_2, OWN_PAGES, 450), (VERSION_1, ALL_PAGES, 450), (VERSION_1, None, 300)],
    ids=["version 2", "version 1", "gVisor"],
)
def test_a_parent_cgroup_s_limit_counts_and_its_page_cache_is_free(
    tmp_path, version, stat, free_bytes
):
    line, folder, limit, usage, unlimited = version
    (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{line}\n")
    for group, most in ("pod", 1000), ("pod/engine", unlimited):
        (path := tmp_path / folder / group).mkdir(parents=True)
        (path / limit).write_text(f"{most}\n")
        (path / usage).write_text("700\n")
        if stat:
            (path / "memory.stat").write_text(stat)
    _, pod = groups = own_cgroups(tmp_path / "cgroup", tmp_path)
    assert min(filter(None, (group.free_bytes() for group in groups))) == free_bytes
    pod.usage.write_text("800\n")
    assert pod.free_bytes() == free_bytes - 100


def measure_under_a_limit():
    limit = psutil.Process().memory_info().data + 300 * MIB
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    probe = HostProbe()
    probe.reset_peak()
    bytes(b"x" * (100 * MIB))
    return probe.free_bytes() / MIB, probe.peak_bytes() / MIB


def test_a_cpu_s_headroom_is_its_rlimit_and_its_peak_is_the_kernel_s():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(measure_under_a_limit) == pytest.approx((300, 100), abs=5)
