"""Lists the findings: why a job is slow or stuck, whatever its verdict."""

from ibexporter.diagnoses.findings import ports, progress, settings

# Each rule takes a `JobOnFabric` and yields its findings. The most severe comes first.
RULES = {
    ports.SICK_LINK: ports.sick_link,
    settings.BAD_GID: settings.bad_gid_in_use,
    settings.GPUDIRECT_OFF: settings.gpudirect_off_in_use,
    ports.IDLE_RAILS: ports.idle_rails,
    ports.SHARED_SLOT: ports.shared_slot,
    ports.NOISY_NEIGHBOUR: ports.noisy_neighbour,
    ports.CONGESTED: ports.congested,
    ports.RETRANSMITTING: ports.retransmitting,
    ports.SLOW_RECEIVER: ports.slow_receiver,
}
# The rules of the first two need the ranks' past, so they are methods of `Progress`.
ENTRIES = (progress.STALLED, progress.NEVER_CONNECTED, *RULES)
