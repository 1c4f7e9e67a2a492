"""The privileged helpers, which have no network: one reads other users' processes, and one InfiniBand ports."""
