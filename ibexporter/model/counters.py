"""Every counter that has a metric of its own: its source, unit, width and name."""

from dataclasses import dataclass

from ibexporter.model.records import DIRECTIONS


@dataclass(frozen=True, eq=False)
class Quantity:
    """What a counter measures, under the name that every driver and route gives it."""

    metric: str
    help: str
    label: str = ""  # tells its counters on one port apart, such as `vl`
    is_gauge: bool = False
    # Stuck at its ceiling, such a counter would show a busy link as idle, so it is left out.
    is_traffic: bool = False
    is_error: bool = False
    # Counted by the physical port, so every virtual function repeats the same number.
    is_physical: bool = False


@dataclass(frozen=True, eq=False)
class Counter:
    """One source of a quantity."""

    quantity: Quantity
    name: str
    index: str = ""  # the value of the quantity's label
    scale: float = 1
    ceiling: int | None = None  # where it sticks
    wraps: bool = False  # at 32 bits


def ceiling(bits: int) -> int:
    return (1 << bits) - 1


# A device that does not answer gives a value with every bit set.
ALL_ONES = ceiling(64)


def _traffic(metric: str, help_text: str, label: str = "") -> tuple[Quantity, Quantity]:
    sent, received = (
        Quantity(metric.format(word), help_text.format(word), label, is_traffic=True) for word in DIRECTIONS
    )
    return sent, received


BYTES = _traffic("ib_port_data_{}_bytes_total", "Bytes {} by the port.")
PACKETS = _traffic("ib_port_packets_{}_total", "Packets {} by the port.")
UNICAST = _traffic("ib_unicast_packets_{}_total", "Unicast packets {}.")
MULTICAST = _traffic("ib_multicast_packets_{}_total", "Multicast packets {}.")

# The stem of each pair of files in `counters/`, and in old MLNX_OFED's `counters_ext/`.
TRAFFIC_FILES = {
    BYTES: ("port_{}_data", "port_{}_data_64"),
    PACKETS: ("port_{}_packets", "port_{}_packets_64"),
    UNICAST: ("unicast_{}_packets", "port_unicast_{}_packets"),
    MULTICAST: ("multicast_{}_packets", "port_multicast_{}_packets"),
}


def _standard(name: str, bits: int, metric: str, help_text: str, is_error: bool = True) -> Counter:
    quantity = Quantity(f"ib_{metric}_total", help_text, is_error=is_error, is_physical=True)
    return Counter(quantity, name, ceiling=ceiling(bits))


# fmt: off
STANDARD = {counter.name: counter for counter in (
    _standard("symbol_error", 16, "symbol_error", "Minor link errors on any physical lane."),
    _standard("link_error_recovery", 8, "link_error_recovery", "Times the link retrained and recovered."),
    _standard("link_downed", 8, "link_downed", "Times the link went down.", False),
    _standard("port_rcv_errors", 16, "port_errors_received", "Packets received with an error."),
    _standard("port_rcv_remote_physical_errors", 16, "port_receive_remote_physical_errors",
              "Packets received that an earlier hop had marked as bad.", False),
    _standard("port_rcv_switch_relay_errors", 16, "port_receive_switch_relay_errors",
              "Packets received that could not be forwarded.", False),
    _standard("port_rcv_discards", 16, "port_discards_received", "Inbound packets discarded.", False),
    _standard("port_xmit_discards", 16, "port_discards_transmitted",
              "Outbound packets discarded because the port was down or congested.", False),
    _standard("port_xmit_constraint_errors", 8, "port_constraint_errors_transmitted",
              "Outbound packets refused by a partition or filter check.", False),
    _standard("port_rcv_constraint_errors", 8, "port_constraint_errors_received",
              "Inbound packets refused by a partition or filter check.", False),
    _standard("local_link_integrity_errors", 4, "local_link_integrity_errors",
              "Times that physical errors passed the port's threshold."),
    _standard("excessive_buffer_overrun_errors", 4, "excessive_buffer_overrun_errors",
              "Times that receive buffers overran in consecutive flow control periods."),
    _standard("VL15_dropped", 16, "vl15_dropped", "Management packets dropped for lack of buffers.", False),
    _standard("port_xmit_wait", 32, "port_transmit_wait",
              "Ticks, of a length set by the device, spent with data to send and no credit.", False),
)}

# Files in `hw_counters/`, under node_exporter's names.
HARDWARE = {name: Quantity(f"ib_{metric}_total", text) for name, metric, text in (
    ("duplicate_request", "duplicate_requests_packets", "Requests received a second time."),
    ("implied_nak_seq_err", "implied_nak_seq_errors", "Acknowledgements that skipped an expected response."),
    ("local_ack_timeout_err", "local_ack_timeout_errors", "Times a sender's acknowledgement timer ran out."),
    ("np_cnp_sent", "np_cnp_packets_sent", "Congestion notifications sent."),
    ("np_ecn_marked_roce_packets", "np_ecn_marked_roce_packets_received", "Packets received with ECN marks."),
    ("out_of_buffer", "out_of_buffer_drops", "Packets dropped because no receive was posted."),
    ("out_of_sequence", "out_of_sequence_packets_received", "Packets received out of order."),
    ("packet_seq_err", "packet_sequence_errors", "Negative acknowledgements received for a sequence gap."),
    ("req_cqe_error", "req_cqes_errors", "Requests completed with an error."),
    ("req_cqe_flush_error", "req_cqes_flush_errors", "Requests flushed from a failed queue pair."),
    ("req_remote_access_errors", "req_remote_access_errors", "Requests that the peer refused access for."),
    ("req_remote_invalid_request", "req_remote_invalid_request_errors", "Requests the peer found invalid."),
    ("resp_cqe_error", "resp_cqes_errors", "Receives completed with an error."),
    ("resp_cqe_flush_error", "resp_cqes_flush_errors", "Receives flushed from a failed queue pair."),
    ("resp_local_length_error", "resp_local_length_errors", "Messages too long for their receive buffer."),
    ("resp_remote_access_errors", "resp_remote_access_errors", "Peers' requests that were refused access."),
    ("rnr_nak_retry_err", "rnr_nak_retry_packets_received", "Receiver-not-ready replies received."),
    ("roce_adp_retrans", "roce_adp_retransmits", "Adaptive RoCE retransmissions."),
    ("roce_adp_retrans_to", "roce_adp_retransmits_timeout", "Adaptive RoCE retransmissions that timed out."),
    ("roce_slow_restart", "roce_slow_restart_used", "Times RoCE slow restart was used."),
    ("roce_slow_restart_cnps", "roce_slow_restart_cnps", "Congestion notifications made by slow restart."),
    ("roce_slow_restart_trans", "roce_slow_restart", "Transitions to RoCE slow restart."),
    ("rp_cnp_handled", "rp_cnp_packets_handled", "Congestion notifications that slowed a sender."),
    ("rp_cnp_ignored", "rp_cnp_ignored_packets_received", "Congestion notifications ignored."),
    ("rx_atomic_requests", "rx_atomic_requests", "Atomic requests received."),
    ("rx_dct_connect", "rx_dct_connect_requests", "Connection requests received by DC targets."),
    ("rx_read_requests", "rx_read_requests", "RDMA READ requests received."),
    ("rx_write_requests", "rx_write_requests", "RDMA WRITE requests received."),
)}
HARDWARE["rx_icrc_encapsulated"] = Quantity(
    "ib_rx_icrc_encapsulated_errors_total", "RoCE packets received with a bad checksum.", is_error=True
)

# Files in `hw_counters/` that mean the same thing on different drivers.
LOSSES = frozenset((
    "duplicate_request", "implied_nak_seq_err", "local_ack_timeout_err", "out_of_sequence", "packet_seq_err",
    "roce_adp_retrans",  # mlx5, and newer bnxt_re
    "to_retransmits", "seq_err_naks_rcvd", "oos_drop_count",  # older bnxt_re
    "tx_rdma_ack_timeout", "req_rx_pkt_seq_err", "resp_rx_outouf_seq",  # ionic, which spells it so
    "retrans_timeout_events",  # efa
))
# Packets sent again for any reason, on ionic, efa and irdma.
RESENT = frozenset(("tx_rdma_retx_pkts", "retrans_pkts", "tcpRetransSegs"))
# Receiver-not-ready replies received, on mlx5, older bnxt_re and ionic.
NOT_READY = frozenset(("rnr_nak_retry_err", "rnr_naks_rcvd", "req_rx_rnr_retry_err"))
# Congestion notifications received, on mlx5, older bnxt_re, ionic and irdma.
SLOWED = frozenset(("rp_cnp_handled", "rx_cnp_pkts", "rx_rdma_cnp_pkts", "cnpHandled"))
# fmt: on

PORT_OTHER = Quantity("ib_port_hw_total", "A driver's own port counter, in the driver's unit.", "counter")
PORT_GAUGE = Quantity("ib_port_hw_value", "A driver's own port gauge.", "counter", is_gauge=True)
DEVICE_OTHER = Quantity("ib_device_hw_total", "A driver's own device counter, in its unit.", "counter")
DEVICE_GAUGE = Quantity("ib_device_hw_value", "A driver's own device gauge.", "counter", is_gauge=True)

VL_BYTES = _traffic("ib_vl_{}_bytes_total", "Bytes {} on a virtual lane.", "vl")
VL_PACKETS = _traffic("ib_vl_{}_packets_total", "Packets {} on a virtual lane.", "vl")
VL_WAIT = Quantity(
    "ib_vl_transmit_wait_total", "Ticks a virtual lane waited for credit.", "vl", is_traffic=True
)
VL_DISCARDS = Quantity("ib_vl_transmit_discards_total", "Outbound packets discarded on a virtual lane.", "vl")
SL_BYTES = _traffic("ib_sl_{}_bytes_total", "Bytes {} on a service level.", "sl")

PRIORITY_BYTES = _traffic("ib_priority_{}_bytes_total", "Bytes {} on a priority, TCP included.", "priority")
PRIORITY_PACKETS = _traffic("ib_priority_{}_packets_total", "Packets {} on a priority.", "priority")
PRIORITY_PAUSES = _traffic("ib_priority_{}_pause_frames_total", "PFC pause frames {}.", "priority")
PRIORITY_PAUSED = _traffic(
    "ib_priority_{}_pause_seconds_total", "Time paused by the PFC frames {}.", "priority"
)
PRIORITY_DISCARDS = Quantity("ib_priority_received_discards_total", "Inbound packets discarded.", "priority")
PRIORITY_MARKED = Quantity("ib_priority_ecn_marked_packets_total", "Packets marked with ECN.", "priority")

PAUSES = _traffic("ib_ethernet_{}_pause_frames_total", "Pause frames {} for the whole link.")
PAUSED = _traffic("ib_ethernet_{}_pause_seconds_total", "Time paused by the frames {} for the whole link.")
CRC_ERRORS = Quantity("ib_ethernet_crc_errors_total", "Frames received with a bad checksum.", is_error=True)
SYMBOL_ERRORS = Quantity(
    "ib_ethernet_symbol_errors_total", "Coding errors that were not corrected.", is_error=True
)
DISCARDS = tuple(
    Quantity(f"ib_ethernet_{word}_discards_total", f"{way} frames discarded by the port.")
    for word, way in zip(DIRECTIONS, ("Outbound", "Inbound"), strict=True)
)
LINK_DROPS = Quantity("ib_ethernet_link_down_total", "Times the Ethernet link went down.")

# These fill up on a healthy link, and hide none of its faults when they do. IBCounterSaturated has the same list.
HARMLESS_WHEN_FULL = (
    "port_xmit_wait|PortVLXmitWait.*|.*[dD]iscard.*|VL15_dropped|.*_(constraint|relay|physical)_errors"
)

REMOTE_ERRORS = STANDARD["port_rcv_remote_physical_errors"]
TRANSMIT_WAIT = STANDARD["port_xmit_wait"]
WIDE_TRANSMIT_WAIT = Counter(TRANSMIT_WAIT.quantity, "PortXmitWait")

QUANTITIES = (
    *(quantity for pair in TRAFFIC_FILES for quantity in pair),
    *(counter.quantity for counter in STANDARD.values()),
    *HARDWARE.values(),
    *(PORT_OTHER, PORT_GAUGE, DEVICE_OTHER, DEVICE_GAUGE),
    *(*VL_BYTES, *VL_PACKETS, VL_WAIT, VL_DISCARDS, *SL_BYTES),
    *(*PRIORITY_BYTES, *PRIORITY_PACKETS, *PRIORITY_PAUSES, *PRIORITY_PAUSED),
    *(PRIORITY_DISCARDS, PRIORITY_MARKED),
    *(*PAUSES, *PAUSED, CRC_ERRORS, SYMBOL_ERRORS, *DISCARDS, LINK_DROPS),
)
