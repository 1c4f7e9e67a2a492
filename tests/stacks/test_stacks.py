"""Real MPI libraries and PyTorch, on a node whose adapter they cannot use."""

import re

import pytest

from tests.stacks.launchers import debian_openmpi, gloo, intel_mpi, mpich, mvapich, openmpi5
from tests.support.tree import write

MCA_FILE, UCX_FILE = ".openmpi/mca-params.conf", "ucx.conf"
NO_DEVICE = "no_device_files"


def case(stack, cause, setting, where="environment", before=""):
    name = re.sub(r"[\s/]+", "_", f"{stack.__name__}-{where}-{setting}")
    return pytest.param(stack, cause, setting, where, before, id=name)


OFI = "export MPIR_CVAR_CH4_NETMOD=ofi"
CASES = [
    case(intel_mpi, "libfabric_forced_tcp", "FI_PROVIDER=tcp"),
    case(intel_mpi, "libfabric_forced_tcp", "I_MPI_OFI_PROVIDER=tcp"),
    case(intel_mpi, "libfabric_forced_tcp", "-genv FI_PROVIDER tcp", "launcher"),
    case(mpich, "ucx_forced_tcp", "UCX_TLS=tcp,self"),
    case(mpich, "ucx_forced_tcp", "-genv UCX_TLS tcp,self", "launcher"),
    case(mpich, "ucx_forced_tcp", "UCX_TLS=tcp,self", UCX_FILE),
    case(mpich, "ucx_devices_unmatched", "UCX_NET_DEVICES=ib0"),
    case(mpich, "libfabric_forced_tcp", "FI_PROVIDER=tcp", before=OFI),
    case(mvapich, "ucx_forced_tcp", "UCX_TLS=tcp,self"),
    case(mvapich, "ucx_forced_tcp", "-genv UCX_TLS tcp,self", "launcher"),
    case(mvapich, "ucx_forced_tcp", "UCX_TLS=tcp,self", UCX_FILE),
    case(mvapich, "libfabric_forced_tcp", "FI_PROVIDER=tcp", before=OFI),
    case(openmpi5, "openmpi_forced_tcp", "OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self"),
    case(openmpi5, "openmpi_forced_tcp", "--mca pml ob1 --mca btl tcp,self", "launcher"),
    case(openmpi5, "openmpi_forced_tcp", "pml = ob1\nbtl = tcp,self", MCA_FILE),
    case(openmpi5, "ucx_forced_tcp", "UCX_TLS=tcp,self"),
    case(openmpi5, "ucx_forced_tcp", "UCX_TLS=tcp,self", UCX_FILE),
    case(debian_openmpi, "openmpi_forced_tcp", "OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self"),
    case(debian_openmpi, "openmpi_forced_tcp", "--mca pml ob1 --mca btl tcp,self", "launcher"),
    case(debian_openmpi, "openmpi_forced_tcp", "pml = ob1\nbtl = tcp,self", MCA_FILE),
]


def main_cause(report):
    assert report["verdict"] == "tcp_fallback"
    return report["causes"][0]["code"]


@pytest.mark.parametrize("stack", [intel_mpi, mpich, mvapich, openmpi5])
def test_with_nothing_set_the_node_is_to_blame(cluster, stack):
    assert main_cause(cluster.run(stack(""))) == NO_DEVICE


@pytest.mark.parametrize(
    ("stack", "settings"),
    [
        (intel_mpi, "I_MPI_FABRICS=shm:tcp"),  # it warns that this fabric is gone, and carries on
        (mpich, "FI_PROVIDER=tcp"),  # it links both UCX and libfabric, and starts only one
        (mpich, "MPIR_CVAR_CH4_NETMOD=ofi UCX_TLS=tcp,self"),
    ],
)
def test_a_setting_that_the_stack_ignores_is_not_blamed(cluster, stack, settings):
    assert main_cause(cluster.run(f"export {settings}", stack(""))) == NO_DEVICE


@pytest.mark.parametrize(("stack", "cause", "setting", "where", "before"), CASES)
def test_a_setting_is_named_and_its_fix_removes_it(cluster, stack, cause, setting, where, before):
    script, options, evidence = [before], "", setting.split()[0]
    if where == "environment":
        script.append(f"export {setting}")
    elif where == "launcher":
        options, evidence = setting, "=".join(setting.split()[1:3])
    else:
        write(cluster.home, {where: f"# a comment\n{setting}"})
        evidence = f"{cluster.home / where}:2"

    report = cluster.run(*script, stack(options))
    assert main_cause(report) == cause
    assert evidence in report["causes"][0]["evidence"]
    fixed = cluster.run(*script, *report["causes"][0]["commands"], stack(""), on_shared_memory=True)
    assert main_cause(fixed) == NO_DEVICE


def test_debian_turns_ucx_off_in_its_own_file(cluster):
    report = cluster.run(debian_openmpi(""))
    assert main_cause(report) == "openmpi_forced_tcp"
    assert "/etc/openmpi/openmpi-mca-params.conf:" in report["causes"][0]["evidence"]
    fixed = cluster.run(*report["causes"][0]["commands"], debian_openmpi(""), on_shared_memory=True)
    assert main_cause(fixed) == NO_DEVICE


def test_gloo_is_on_tcp_by_design(cluster):
    report = cluster.run(gloo())
    assert (report["verdict"], report["causes"][0]["code"]) == ("tcp_by_design", "gloo_backend")
    assert not report["causes"][0]["commands"]
