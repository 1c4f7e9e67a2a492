"""Words the reasons for the verdict `unknown`. The sampler or the analysis gives the code."""

from ibexporter.diagnoses.entry import OPERATOR, Diagnosis, by_code


def _reason(code: str, summary: str, fix: str = "") -> Diagnosis:
    return Diagnosis(code, summary, fix, OPERATOR, severity="note")


REASONS = by_code(
    _reason(
        "no_permission",
        "The job's processes cannot be read.",
        "Run the inspector, or run as the job's owner or root.",
    ),
    _reason("inspector_unreachable", "The inspector does not answer.", "Check ibexporter-inspector.socket."),
    _reason(
        "processes_hidden",
        "The job's processes are not in procfs.",
        "Run in the host's PID namespace, without hidepid.",
    ),
    _reason("processes_stuck", "Reading the job's processes hangs, as it does when a file system is stuck."),
    _reason(
        "sockets_unreadable",
        "TCP sockets cannot be listed.",
        "That takes a live procfs and the tcp_diag module.",
    ),
    _reason(
        "network_namespace", "The job has its own network namespace.", "Entering it takes CAP_SYS_ADMIN."
    ),
    _reason(
        "traffic_unattributable",
        "The job holds a port whose traffic cannot be measured, or cannot be told from others'.",
    ),
    _reason(
        "device_in_pod",
        "The pod has an RDMA device that the host cannot see.",
        "Only shared netns mode shows it.",
    ),
    _reason("too_large", "The job has more processes, descriptors or memory maps than are read."),
    _reason(
        "analysis_failed",
        "A fault in ibexporter keeps it from judging this job.",
        "The daemon's log has the details.",
    ),
    _reason("no_rank", "No MPI or NCCL rank ran on this node for long enough to be seen."),
)
# A job can be `unknown` for these on a healthy node, and nothing can be granted that would help.
ORDINARY_REASONS = ("traffic_unattributable", "no_rank")
