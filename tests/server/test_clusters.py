"""Daemons and workers, as schedulers and launchers start them."""

import os
import sys
from types import SimpleNamespace

import psutil
import pytest

import feedline as fl
from feedline.session import addresses
from feedline.session.environment import current_environment
from feedline_engine.functions.ranks import jax_group
from feedline_engine.process import machine
from support.service import run_trainer, stop_daemon_at

CGROUP_2 = "0::/system.slice/slurmstepd.scope/job_{}/step_0/user/task_{}\n"
CGROUP_1 = "5:memory:/slurm/uid_1/job_{0}/step_0/task_{1}\n4:cpuset:/slurm/uid_1/job_{0}/step_0\n"


@pytest.mark.parametrize("layout", [CGROUP_1, CGROUP_2])
def test_the_tasks_of_one_srun_share_a_daemon(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")

    def address(job, task):
        (tmp_path / "cgroup").write_text(layout.format(job, task))
        return addresses.automatic_address()

    assert address(job=7, task=0) == address(job=7, task=5) != address(job=8, task=0)


def test_sockets_avoid_a_folder_that_is_deep_or_shared(address, monkeypatch):
    short = os.path.dirname(address)
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    mounts.append(SimpleNamespace(mountpoint=f"{short}/nfs", fstype="nfs4"))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    for name, used in [("own", True), ("nfs/job", False), ("deep" * 20, False)]:
        os.makedirs(folder := f"{short}/{name}")
        monkeypatch.setenv("TMPDIR", folder)
        assert addresses.automatic_address().startswith(folder if used else f"/tmp/feedline-{os.getuid()}/")


def test_workers_are_not_bound_as_the_first_rank_is(address, monkeypatch):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        pytest.skip("binding needs two cores")
    monkeypatch.delenv("FEEDLINE_ADDRESS")
    monkeypatch.setenv("XDG_RUNTIME_DIR", os.path.dirname(address))
    script = f"""
        os.sched_setaffinity(0, {cores[:1]})
        os.environ.update(OMP_PROC_BIND="true", OMP_PLACES="cores")
        where = lambda _: f"{{len(os.sched_getaffinity(0))}} {{os.getenv('OMP_PROC_BIND')}} {{os.getenv('OMP_PLACES')}}"
        print(*fl.Dataset.range(1).map(where))
    """
    count, *binding = run_trainer(script).split()
    stop_daemon_at(addresses.automatic_address())
    assert int(count) >= len(cores) and binding == ["false", "None"]


def test_a_ranks_own_variables_do_not_tell_its_workers_apart(monkeypatch):
    def variables(rank):
        names = (
            "SLURM_PROCID SLURM_CPU_BIND_LIST SLURM_MEM_BIND SLURM_STEP_GPUS GPU_DEVICE_ORDINAL PALS_RANKID"
        )
        for name in [
            *names.split(),
            "FLUX_TASK_RANK",
            "HOROVOD_LOCAL_RANK",
            "ZE_AFFINITY_MASK",
            "OMP_PLACES",
        ]:
            monkeypatch.setenv(name, str(rank))
        return current_environment(fl.Dataset.range(1)._plan).variables

    assert variables(0) == variables(1)


@pytest.mark.parametrize(("client", "group"), [(None, None), (object(), (1, 4))])
def test_an_older_jax_gives_its_rank(client, group, monkeypatch):
    jax = SimpleNamespace(distributed=SimpleNamespace(), process_index=lambda: 1, process_count=lambda: 4)
    monkeypatch.setitem(sys.modules, "jax", jax)
    private = SimpleNamespace(global_state=SimpleNamespace(client=client))
    monkeypatch.setitem(sys.modules, "jax._src.distributed", private)
    assert jax_group() == group
