"""The one privileged part: it reads other users' processes for the daemon, and has no network."""
