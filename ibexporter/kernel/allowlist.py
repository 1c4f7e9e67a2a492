"""All that may leave a job's process. Environments hold secrets, so nothing else is ever kept."""

import re

IDENTITY_VARIABLES = """
    SLURM_JOB_NODELIST SLURM_JOB_NUM_NODES SLURM_JOB_NAME SLURM_JOB_ACCOUNT SLURM_JOB_PARTITION
    SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID SLURM_HET_SIZE
    PBS_JOBID PBS_JOBNAME PBS_QUEUE PBS_ACCOUNT PBS_NUM_NODES
    LSB_JOBNAME LSB_QUEUE LSB_PROJECT_NAME LSB_MCPU_HOSTS
    FLUX_JOB_NNODES
    OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE PMI_SIZE MPI_LOCALNRANKS WORLD_SIZE LOCAL_WORLD_SIZE
""".split()  # noqa: SIM905

TRANSPORT_VARIABLES = """
    OMPI_MCA_pml OMPI_MCA_btl OMPI_MCA_mtl OMPI_MCA_opal_common_ucx_devices
    OMPI_MCA_opal_common_ofi_provider_include OMPI_MCA_mtl_ofi_provider_include
    OMPI_MCA_btl_openib_allow_ib OMPI_MCA_btl_openib_if_include OMPI_MCA_btl_openib_cpc_include
    OMPI_MCA_btl_openib_pkey OMPI_MCA_btl_openib_ib_pkey_val OMPI_MCA_btl_openib_ib_pkey
    OMPI_MCA_btl_openib_ib_service_level OMPI_MCA_btl_ofi_mode
    UCX_TLS UCX_NET_DEVICES UCX_IB_PKEY UCX_IB_SL UCX_IB_TRAFFIC_CLASS UCX_IB_MLX5_DEVX UCX_IB_MLX5_DEVX_OBJECTS
    FI_PROVIDER FI_PROVIDER_PATH FI_VERBS_IFACE FI_VERBS_DEVICE_NAME FI_OPX_PKEY FI_OPX_SL
    MPIR_CVAR_CH4_NETMOD
    I_MPI_FABRICS I_MPI_FABRICS_LIST I_MPI_FALLBACK I_MPI_DEVICE I_MPI_OFI_PROVIDER I_MPI_DAPL_PROVIDER
    DAPL_IB_PKEY DAPL_IB_SL DAPL_TCLASS DAPL_IB_SERVICE_LEVEL DAPL_IB_PKEY_INDEX
    MV2_IBA_HCA MV2_DEFAULT_PKEY MV2_DEFAULT_SERVICE_LEVEL MVP_IBA_HCA
    PSM2_PKEY HFI_SL PSM3_HAL PSM3_NIC PSM3_PKEY PSM3_NIC_SL
    NCCL_NET NCCL_NET_PLUGIN NCCL_IB_DISABLE NCCL_IB_HCA NCCL_IB_GID_INDEX NCCL_SOCKET_IFNAME
    NCCL_IB_PKEY NCCL_IB_SL NCCL_IB_TC
    NCCL_NET_GDR_LEVEL NCCL_DMABUF_ENABLE NCCL_GIN_ENABLE NCCL_GIN_TYPE NCCL_GDRCOPY_ENABLE
    MOONCAKE_PROTOCOL MOONCAKE_DEVICE MC_TE_FILTERS MC_MS_FILTERS
    UCX_IB_GID_INDEX FI_VERBS_GID_IDX OMPI_MCA_btl_openib_gid_index MV2_DEFAULT_GID_INDEX
    MELLANOX_VISIBLE_DEVICES
""".split()  # noqa: SIM905

VARIABLES = frozenset(name.encode() for name in IDENTITY_VARIABLES + TRANSPORT_VARIABLES)
# One node list for each component of a heterogeneous Slurm job.
NUMBERED_VARIABLES = re.compile(rb"SLURM_JOB_NODELIST_HET_GROUP_[0-9]")
HOST_LISTS = (b"SLURM_JOB_NODELIST", b"LSB_MCPU_HOSTS")

# Variables whose presence is a fact, but whose value is nobody's business.
MARKER_VARIABLES = frozenset(
    b"APPTAINER_CONTAINER SINGULARITY_CONTAINER MC_FORCE_TCP MOONCAKE_MASTER MOONCAKE_CONFIG_PATH".split()
)

# These say where a stack's files are. Only the path of such a file is kept.
PLACES = re.compile(rb"(?:^|\0)(HOME|OPAL_PREFIX|OPAL_SYSCONFDIR|UCX_CONFIG_DIR|NCCL_CONF_FILE)=([^\0]*)")

# The start of the file name of a mapped library.
LIBRARIES = re.compile(
    rb"""
    libmpi(?:ch|_cray|_gnu\w*|_intel)?\.so | libmpi-[0-9a-f]{8}\.so | libopen-pal[.-] | mca_(?:pml|btl|mtl)_\w+\.so
    | libucp[.-] | libuct_(?:ib|cma|cuda)[.-]
    | libfabric[.-] | lib\w+-fi\.so | libpsm2\.so | libdat2?\.so | libdapl\w*\.so
    | lib[nr]ccl\.so | lib[nr]ccl-net | libtorch_cpu\.so | libcuda\.so | libgloo
    | nvshmem_transport_ib(?:gda|devx)\. | libdoca_gpunetio | libgdrapi[.-] | libnccl_ep[.-]
    | libplugin_UCX[.-] | libtransfer_engine[.-] | (?<=/mooncake/)(?:engine|store)\.(?:[\w-]+\.)?so
    | libibverbs[.-] | lib\w+-rdmav\d+\.so | lib(?:mlx[45]|efa|mana|hns|ionic)[.-]
    """,
    re.VERBOSE,
)
SHARED_MEMORY = re.compile(rb"nccl-|(?:sm|vader)_segment|mpich_shm|ucx_shm_posix|Intel_MPI_|psm[23]_shm")

# PyTorch starts the first for each NCCL process group, and the second for Gloo's TCP transport.
# NCCL names its own threads only if NCCL_SET_THREAD_NAME is set.
THREAD_NAMES = ("pt_nccl_watchdg", "gloo_tcp_loop", "NCCL ", "NCCL GIN")

# Processes of which it may be told where their standard output goes, so that an epilog can add to it.
BATCH_SCRIPTS = ("slurm_script",)
