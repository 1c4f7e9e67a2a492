"""How each RDMA driver differs from the standard."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ibexporter.kernel.files import as_text
from ibexporter.model import counters
from ibexporter.model.counters import Counter, Quantity
from ibexporter.model.hardware import LARGEST_MTU_BYTES
from ibexporter.model.records import RX, TX

NOTHING = "(?!)"
# These files are in `hw_counters/`, but are not counters.
CONTROLS = ("lifespan", "clear_counters")


@dataclass(frozen=True)
class Fallback:
    """Files in `hw_counters/` whose sum stands in for a standard counter, for each direction."""

    sent: tuple[str, ...]
    received: tuple[str, ...]
    scale: int = 1


def files(sent: str, received: str, scale: int = 1) -> Fallback:
    return Fallback(tuple(sent.split("+")), tuple(received.split("+")), scale)


@dataclass(frozen=True)
class Driver:
    name: str
    modules: tuple[str, ...] = ()  # The `device/driver` link may name any of these.
    marker: str = ""  # No other driver has this file in `hw_counters/`.
    prefixes: tuple[str, ...] = ()  # Its devices' names start so, until udev renames them.
    word: int = 4  # The standard data counters count in units of this many bytes.
    roce_headers: int = 58  # The counters add this many bytes to each packet's payload.
    bytes: tuple[Fallback, ...] = (files("tx_bytes", "rx_bytes"),)
    packets: tuple[Fallback, ...] = (files("tx_pkts", "rx_pkts"),)
    wrapping: str = NOTHING  # This pattern matches the hw_counters that are 32 bits wide.
    gauges: str = NOTHING
    # The start of a lane counter's name gives its quantity and its scale.
    lanes: Mapping[str, tuple[Quantity, int]] = field(default_factory=dict)
    allows_hiding: bool = False  # A library can make queue pairs that the kernel does not list.
    # Whether a query gives live sequence numbers. None where the driver's source does not settle that.
    numbers_packets: bool | None = None
    mtu: int = LARGEST_MTU_BYTES  # This is the largest on an InfiniBand link layer.
    hidden_mtu: int = 0
    guesses_rate: bool = False  # In some kernels, the driver states a rate that it does not know.
    refreshed: tuple[str, ...] = ()  # The adapter may update these byte counters only once a second.
    repeats_bytes: bool = False  # Each port may show the whole device's bytes.

    def hardware_counter(self, file: str, of_device: bool = False) -> Counter:
        """What a file in `hw_counters/` counts."""
        name = as_text(file)
        wraps = bool(re.fullmatch(self.wrapping, name))
        lane = re.fullmatch(r"(\D+)(\d+)(,32)?", name)
        if lane and lane[1] in self.lanes:
            quantity, scale = self.lanes[lane[1]]
            return Counter(quantity, name, index=lane[2], scale=scale, wraps=wraps)
        if name in counters.HARDWARE and not of_device:
            return Counter(counters.HARDWARE[name], name, wraps=wraps)
        if re.fullmatch(self.gauges, name):
            return Counter(counters.DEVICE_GAUGE if of_device else counters.PORT_GAUGE, name, index=name)
        other = counters.DEVICE_OTHER if of_device else counters.PORT_OTHER
        return Counter(other, name, index=name, wraps=wraps)


DRIVERS = (
    Driver(
        "mlx5",
        modules=("mlx5_core", "mlx5_core.sf"),
        marker="rx_dct_connect",
        prefixes=("mlx5_",),
        wrapping=r"(?!np_|rp_|cc_|rdma_|rx_icrc).*",
        allows_hiding=True,
        numbers_packets=True,
    ),
    Driver(
        "mlx4",
        modules=("mlx4_core",),
        marker="num_cqovf",
        prefixes=("mlx4_",),
        wrapping=".*",
        numbers_packets=True,
    ),
    Driver("mthca", modules=("ib_mthca",), prefixes=("mthca",)),
    Driver("qib", modules=("ib_qib",), prefixes=("qib",), numbers_packets=True),
    Driver(
        "hfi1",
        modules=("hfi1",),
        marker="TxWords",
        prefixes=("hfi1_", "opap"),
        word=8,
        mtu=8192,
        hidden_mtu=10240,
        bytes=(files("TxWords", "RxWords", scale=4),),
        packets=(files("TxPkt", "RxPkt"),),
        wrapping=r".*,32",
        lanes={
            "TxFlitVL": (counters.VL_BYTES[TX], 8),
            "DcRxFlitVl": (counters.VL_BYTES[RX], 8),
            "TxPktVL": (counters.VL_PACKETS[TX], 1),
            "DcRxPktVl": (counters.VL_PACKETS[RX], 1),
            "TxWaitVL": (counters.VL_WAIT, 1),
            "XmitDscdVl": (counters.VL_DISCARDS, 1),
        },
        numbers_packets=True,
    ),
    Driver(
        "bnxt_re",
        modules=("bnxt_en", "bnxt_re"),
        marker="recoverable_errors",
        prefixes=("bnxt_re",),
        bytes=(files("tx_roce_only_bytes", "rx_roce_only_bytes"), files("tx_bytes", "rx_bytes")),
        packets=(files("tx_roce_only_pkts", "rx_roce_only_pkts"), files("tx_pkts", "rx_pkts")),
        gauges=r"active_.*|watermark_.*|db_fifo_register",
        guesses_rate=True,
        refreshed=("tx_bytes", "port_xmit_data"),
    ),
    Driver(
        "irdma",
        modules=("ice", "i40e", "idpf", "irdma"),
        marker="ip4OutOctets",
        prefixes=("irdma", "i40iw"),
        bytes=(files("ip4OutOctets+ip6OutOctets", "ip4InOctets+ip6InOctets"),),
        packets=(files("ip4OutPkts+ip6OutPkts", "ip4InPkts+ip6InPkts"),),
        guesses_rate=True,
        numbers_packets=False,  # a query gives the values that they started from
    ),
    Driver(
        "efa",
        modules=("efa",),
        marker="rdma_read_resp_bytes",
        prefixes=("efa_", "rdmap"),
        guesses_rate=True,
        numbers_packets=False,
    ),
    Driver(
        "erdma",
        modules=("erdma",),
        marker="tx_bytes_cnt",
        prefixes=("erdma",),
        bytes=(files("tx_bytes_cnt", "rx_bytes_cnt"), files("hw_tx_bytes_cnt", "hw_rx_bytes_cnt")),
        packets=(files("tx_packets_cnt", "rx_packets_cnt"), files("hw_tx_packets_cnt", "hw_rx_packets_cnt")),
        numbers_packets=False,
    ),
    Driver(
        "mana",
        modules=("mana",),
        marker="num_qps_congested",
        prefixes=("mana",),
        packets=(files("tx_packets", "rx_packets"),),
        gauges="current_rate",
        repeats_bytes=True,
        numbers_packets=False,
    ),
    Driver(
        "ionic",
        modules=("ionic",),
        marker="tx_rdma_ucast_bytes",
        prefixes=("ionic_",),
        bytes=(files("tx_rdma_ucast_bytes+tx_rdma_mcast_bytes", "rx_rdma_ucast_bytes+rx_rdma_mcast_bytes"),),
        packets=(files("tx_rdma_ucast_pkts+tx_rdma_mcast_pkts", "rx_rdma_ucast_pkts+rx_rdma_mcast_pkts"),),
    ),
    Driver(
        "rxe",
        marker="rcvd_pkts",
        prefixes=("rxe",),
        roce_headers=44,
        bytes=(files("sent_bytes", "rcvd_bytes"),),
        packets=(files("sent_pkts", "rcvd_pkts"),),
        numbers_packets=True,
    ),
    Driver("siw", prefixes=("siw",), numbers_packets=False),
)

UNKNOWN = Driver("unknown")


def identify(module: str, hardware_files: Collection[str], device: str) -> Driver:
    """The driver by its link, else by its files, else by the device's name, which udev may have changed."""
    candidates = (
        *(driver for driver in DRIVERS if module in driver.modules),
        *(driver for driver in DRIVERS if driver.marker in hardware_files),
        *(driver for driver in DRIVERS if device.startswith(driver.prefixes)),
    )
    return candidates[0] if candidates else UNKNOWN
