"""Reads devices and their ports, each part at its own pace."""
