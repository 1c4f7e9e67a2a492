"""Finds who uses a device, and queries their queue pairs within a budget."""
