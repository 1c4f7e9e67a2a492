"""Why a job can be slow or stuck, whatever its verdict, and who can change that."""

from collections.abc import Sequence
from typing import NamedTuple

from ibexporter.diagnoses.facts import OPERATOR, USER
from ibexporter.model.snapshot import Finding


class Kind(NamedTuple):
    code: str
    summary: str
    fix: str
    actor: str

    def found(
        self, evidence: str, commands: Sequence[str] = (), confirm: str = "", actor: str = ""
    ) -> Finding:
        """Whatever needs confirming is an inference."""
        return Finding(
            self.code, evidence, self.fix, actor or self.actor, tuple(commands), bool(confirm), confirm
        )


STALLED = Kind(
    "stalled",
    "Steady traffic has stopped for far longer than the job's own pauses.",
    "If a link failed, have it repaired, and restart the job from its checkpoint. Otherwise see where the ranks wait.",
    USER,
)
NEVER_CONNECTED = Kind(
    "never_connected",
    "The ranks are up, but have exchanged nothing with the job's other nodes.",
    "Any one node can hold it up, so run `ibexporter doctor` on each. Mend what is wrong, and restart the job.",
    USER,
)
SICK_LINK = Kind(
    "sick_link",
    "A link that the job uses is down, slow, flapping or has errors.",
    "Drain the node, and check the cable, the switch port and the adapter's slot.",
    OPERATOR,
)
BAD_GID = Kind(
    "bad_gid",
    "The GID index that is set is empty, link-local or RoCE v1, although a routable RoCE v2 one exists.",
    "Use the routable one. Indexes differ between nodes, so it is safest to let a recent stack choose.",
    USER,
)
GPUDIRECT_OFF = Kind(
    "gpudirect_off",
    "NCCL cannot use GPUDirect RDMA, so it copies GPU data through the host's memory.",
    "Remove any setting that turns it off. The node needs the nvidia_peermem module, or NVIDIA's open kernel module.",
    OPERATOR,
)
IDLE_RAILS = Kind(
    "idle_rails",
    "The job fills a port, while like ports that it could use are idle.",
    "Let the ranks use every port of the compute fabric, or give each rank its nearest.",
    USER,
)
SHARED_SLOT = Kind(
    "shared_slot",
    "The job's ports are on one card, whose PCIe slot is full before they are.",
    "Cable one port of each card, and have jobs use those.",
    OPERATOR,
)
NOISY_NEIGHBOUR = Kind(
    "noisy_neighbour",
    "Another job, or storage, takes most of a nearly full port that the job needs.",
    "Give such jobs ports or nodes of their own, or a service level with a share of the link.",
    OPERATOR,
)
CONGESTED = Kind(
    "congested",
    "The fabric holds back a port that the job is sending on.",
    "Look for an oversubscribed uplink or a slow receiver. Many ranks sending to one can cause it too.",
    OPERATOR,
)
RETRANSMITTING = Kind(
    "retransmitting",
    "Packets are lost and sent again on a port that the job uses.",
    "On RoCE, check that PFC and ECN cover the job's traffic class. Otherwise look for a bad link on the path.",
    OPERATOR,
)
SLOW_RECEIVER = Kind(
    "slow_receiver",
    "Packets are sent again because their receiver has no buffer ready. The fabric loses none of them.",
    "Look for a rank on another node that falls behind: it may share its core, or have many ranks sending to it.",
    USER,
)

# The gravest first.
KINDS = {
    kind.code: kind
    for kind in (
        STALLED, NEVER_CONNECTED, SICK_LINK, BAD_GID, GPUDIRECT_OFF, IDLE_RAILS, SHARED_SLOT, NOISY_NEIGHBOUR,
        CONGESTED, RETRANSMITTING, SLOW_RECEIVER,
    )
}  # fmt: skip
