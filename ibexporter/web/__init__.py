"""The daemon's listeners: HTTP for everyone, and a Unix socket that knows its caller."""
