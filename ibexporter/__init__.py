"""InfiniBand and RoCE metrics per port and per job, with TCP fallback detection."""

__version__ = "0.3.0"
