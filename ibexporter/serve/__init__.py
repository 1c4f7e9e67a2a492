"""The daemon and its listeners: HTTP for everyone, and a Unix socket that knows its caller."""
