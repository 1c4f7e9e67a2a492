"""What the demo cluster is built to show."""

DEMO_FINDINGS = (
    "stalled", "never_connected", "sick_link", "bad_gid", "gpudirect_off", "idle_rails", "shared_slot",
    "noisy_neighbour", "congested", "retransmitting", "slow_receiver",
)  # fmt: skip
