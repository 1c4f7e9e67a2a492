"""Public reports of fallback whose cause is known. What a report leaves out is filled in with the usual."""

import pytest

from ibexporter.diagnoses import causes
from tests.analysis.test_causes import EFA, MLX5, NCCL, OMNI_PATH, OMPI, UCX, VERBS, observe

# The cause, a word of the true fix, and the inputs.
REPORTS = {
    "dstackai/dstack 2712": ("no_verbs_library", "rdma-core", MLX5, NCCL, "", "container"),
    "horovod/horovod 1117": (
        "no_verbs_provider",
        "provider",
        MLX5,
        (*NCCL, *OMPI, VERBS[0]),
        "",
        "container",
    ),
    "NVIDIA-NeMo/RL 2359": (
        "nccl_plugin_missing",
        "LD_LIBRARY_PATH",
        EFA,
        (*NCCL, VERBS[0]),
        "",
        "container",
    ),
    "openucx/ucx 9383": (
        "ucx_devices_unmatched",
        "RDMA port",
        MLX5,
        OMPI + UCX,
        "UCX_NET_DEVICES=ibp193s0f0",
        "",
    ),
    "rcgsheffield/sheffield_hpc 749": (
        "intel_mpi_socket_provider",
        "tmi.conf",
        OMNI_PATH,
        ("intel/mpi/libmpi.so.12",),
        "",
        "",
    ),
    "openucx/ucx 8397": (
        "ucx_without_verbs",
        "with verbs",
        {"name": "mlx4_0", "module": "mlx4_core"},
        OMPI + UCX[:1],
        "",
        "",
    ),
}


@pytest.mark.parametrize("report", REPORTS)
def test_the_known_cause_is_named(tree, processes, report):
    code, advice, *inputs = REPORTS[report]
    cause = causes.explain(observe(tree, processes, *inputs))[0]
    assert cause.code == code
    assert advice in cause.fix
