"""Every metric family that is not a kernel counter. The manual's list is generated from here."""

from collections.abc import Sequence
from dataclasses import dataclass

from ibexporter.model.counters import DEVICE_GAUGE, DEVICE_OTHER, QUANTITIES, Quantity
from ibexporter.model.records import DIRECTIONS


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    labels: tuple[str, ...]
    help: str

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")


# Each row is one series: its label values, in the family's order, and its value.
Rows = Sequence[tuple[tuple[str, ...], float]]

ALL: list[Family] = []


def _family(name: str, labels: str, help_text: str) -> Family:
    ALL.append(Family(name, tuple(labels.split()), help_text))
    return ALL[-1]


def _pair(name: str, labels: str, help_text: str) -> tuple[Family, Family]:
    """Makes a family for each direction, whose word takes the place of `{}`."""
    sent, received = (_family(name.format(word), labels, help_text.format(word)) for word in DIRECTIONS)
    return sent, received


def _of_quantity(quantity: Quantity) -> Family:
    owner = "device" if quantity in (DEVICE_OTHER, DEVICE_GAUGE) else "device port"
    return _family(quantity.metric, f"{owner} {quantity.label}", quantity.help)


# fmt: off
DEVICES = _family("ib_devices", "", "RDMA devices on the node, but for transient and management ones. Can be 0.")
DEVICE_LOST = _family("ib_device_lost", "device", "1 for an adapter that was here and has gone.")
INFO = _family("ib_info", "device board_id firmware_version hca_type", "A device's identity.")
PORT_INFO = _family("ib_port_info", "device port driver link_layer netdev pci_address numa_node guid lid",
                    "A port's identity, to join on.")
STATE = _family("ib_state_id", "device port", "1 down, 2 init, 3 armed, 4 active, 5 active defer.")
TRANSIENT = _family("ib_port_transient", "device port", "1 for a virtual port that goes down or away in ordinary use.")
PHYSICAL_STATE = _family("ib_physical_state_id", "device port",
                         "1 sleep, 2 polling, 3 disabled, 4 training, 5 link up, 6 error recovery, 7 test.")
RATE = _family("ib_rate_bytes_per_second", "device port", "The link's rate in each direction.")
DATA_RATE = _family("ib_data_rate_bytes_per_second", "device port",
                    "The data that the link can carry, where that is less than its rate: on SDR, DDR and QDR.")
SUPPORTED_RATE = _family("ib_supported_rate_bytes_per_second", "device port", "The most that the port can run at.")
MTU = _family("ib_port_mtu_bytes", "device port", "An InfiniBand port's active MTU.")
PCIE_RATE = _family("ib_pcie_rate_bytes_per_second", "device", "What the adapter's PCIe link can carry.")
PROBLEM = _family("ib_port_problem", "device port problem", "1 for each thing that is wrong with the link.")
SATURATED = _family("ib_port_saturated", "device port counter", "1 while a counter is stuck at its ceiling.")
FEATURE = _family("ib_port_feature", "device port feature status",
                  "Whether `bytes`, `lanes` and `congestion` are available, and whether `ipoib` is in the bytes.")
PKEY = _family("ib_port_pkey_info", "device port pkey membership", "A partition that the port belongs to.")
SL_TO_VL = _family("ib_sl_vl_info", "device port sl vl", "The virtual lane that a service level maps to.")

PEAK = _pair("ib_port_{}_peak_bytes_per_second", "device port", "The highest rate {} in the last 75 seconds.")
BANDS = _pair("ib_port_{}_utilisation_seconds_total", "device port band",
              "Time for which the bytes {} were in this percentage band of the link's rate.")
UNATTRIBUTED = _pair("ib_unattributed_{}_bytes_total", "device port reason", "Bytes {} that are no job's.")
PENDING = _pair("ib_pending_{}_bytes", "device port",
                "Bytes {} that wait for evidence of their owner, or are being paid out.")

OF_QUANTITY = {quantity: _of_quantity(quantity) for quantity in QUANTITIES}

JOB_INFO = _family("ib_job_info", "job_id scheduler partition array_id user account name",
                   "1 for each job on the node. The last three labels are opt-in.")
JOB_SEEN = _family("ib_job_first_seen_timestamp_seconds", "job_id",
                   "When the job's counters started from zero. It stays as long as they do.")
JOB_RECORD = _family("ib_job_record_info", "job_id scheduler partition array_id user account name",
                     "The same as ib_job_info, but it stays as long as the job's counters do.")
JOB_ENDED = _family("ib_job_ended_timestamp_seconds", "job_id", "When the job ended on this node.")
JOB_PARTIAL = _family("ib_job_partial", "job_id", "1 if the job began before the daemon did.")
JOB_SECONDS = _family("ib_job_transport_seconds_total", "job_id verdict", "Time under each verdict.")
JOB_FALLBACK = _family("ib_job_fallback_seconds_total", "job_id cause actor", "Time on TCP, by main cause.")
JOB_FINDING = _family("ib_job_finding", "job_id finding", "1 for each reason why the job is slow or stuck.")
JOB_FINDING_SECONDS = _family("ib_job_finding_seconds_total", "job_id finding",
                              "Time under each finding. A silence that ended by itself does not count.")
CAUSE = _family("ib_cause_info", "cause summary fix", "In words, each main cause that a job on the node has.")
JOB_PEAK = _family("ib_job_rdma_peak_bytes_per_second", "job_id device port",
                   "The job's highest rate so far, in either direction.")
JOB_LINK = _family("ib_job_link_rate_bytes_per_second", "job_id device port", "The rate of a link that it used.")
JOB_LINK_DATA = _family("ib_job_link_data_rate_bytes_per_second", "job_id device port",
                        "The data that this link can carry, where that is less than its rate.")
JOB_PROBLEM = _family("ib_job_port_problem_seconds_total", "job_id device port problem",
                      "Time for which a port had a problem, while the job used it or was on TCP.")
JOB_ERRORS = _family("ib_job_link_errors_total", "job_id device port counter", "Errors on a port while it used it.")
JOB_NODES = _family("ib_job_nodes", "job_id", "How many nodes the job says it has.")
JOB_POD = _family("ib_job_pod_info", "job_id pod", "1 for each of a Kubernetes workload's pods on the node.")
JOB_PORT = _family("ib_job_port_info", "job_id device port", "1 where the job holds the port.")
JOB_TRANSPORT = _family("ib_job_transport", "job_id verdict", "1 for the job's current verdict.")
JOB_UNKNOWN = _family("ib_job_unknown_reason", "job_id reason", "1 for what makes the verdict unknown.")
JOB_CAUSE = _family("ib_job_fallback_cause", "job_id cause", "1 for each cause found.")
JOB_MAIN_CAUSE = _family("ib_job_main_cause", "job_id cause actor",
                         "The cause to fix first, and who can. Where nodes differ, the lowest value is the job's.")
JOB_REQUESTED = _family("ib_job_requested_info", "job_id setting requested vl",
                        "The partition key, service level or traffic class that the job asked for.")
JOB_REQUEST_FAULT = _family("ib_job_request_fault", "job_id fault", "1 for each fault in what the job asked for.")
JOB_QUIET = _family("ib_job_quiet_seconds", "job_id", "Time since the job's last traffic to its other nodes.")
JOB_RDMA = _pair("ib_job_rdma_{}_bytes_total", "job_id device port attribution", "Port bytes {} for the job.")
JOB_POSSIBLE = _pair("ib_job_rdma_{}_possible_bytes_total", "job_id device port",
                     "Shared bytes {} that could be this job's. Never sum them over jobs.")
JOB_PACKETS = _pair("ib_job_rdma_{}_packets_total", "job_id device port",
                    "Packets {} for the job, in the times when they are known.")
JOB_LANES = {label: _pair(f"ib_job_{label}_{{}}_bytes_total", f"job_id device port {label}",
                          f"The job's bytes {{}} on a {lane}, where that is known.")
             for label, lane in (("vl", "virtual lane"), ("sl", "service level"), ("priority", "RoCE priority"))}
JOB_WAIT = _family("ib_job_transmit_wait_total", "job_id device port", "The job's share of the port's transmit wait.")
JOB_PAUSED = _family("ib_job_pause_seconds_total", "job_id device port", "Its share of the time that it was paused.")
JOB_TCP = _pair("ib_job_tcp_{}_bytes_total", "job_id peer interface",
                "Payload {} by the job's TCP sockets, to and from other hosts.")

BUILD = _family("ibexporter_build_info", "version python_version", "The exporter's version.")
SIMULATED = _family("ibexporter_simulated", "", "1 if the data is made up, as under `ibexporter demo`.")
RELOADED = _family("ibexporter_config_last_reload_successful", "", "0 if the last configuration was refused.")
SAMPLED = _family("ibexporter_sample_timestamp_seconds", "", "When the data being served was sampled.")
SOURCE_SUCCESS = _family("ibexporter_source_success", "source device", "Whether the source's last read worked.")
SOURCE_STALE = _family("ibexporter_source_stale", "source device", "1 while a read has hung for over 10 seconds.")
SOURCE_DURATION = _family("ibexporter_source_duration_seconds", "source device", "How long its last read took.")
SOURCE_AGE = _family("ibexporter_source_sample_age_seconds", "source device",
                     "The age of the source's data when the sample was taken.")
SOURCE_ERRORS = _family("ibexporter_source_errors_total", "source device", "Reads that failed or lost data.")
UNRECOGNISED = _family("ibexporter_unrecognised_processes", "scheduler",
                       "Processes that a scheduler is running while none of its jobs is recognised.")
OVER_LIMIT = _family("ibexporter_jobs_over_limit", "", "Jobs left out because the node has more than 1024.")
CPU = _family("process_cpu_seconds_total", "", "The daemon's CPU time.")
MEMORY = _family("process_resident_memory_bytes", "", "The daemon's resident memory.")
STARTED = _family("process_start_time_seconds", "", "When the daemon started.")
# fmt: on
