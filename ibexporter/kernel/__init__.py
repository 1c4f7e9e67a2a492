"""One reader per kernel interface: bytes in, typed records out. Nothing here knows of jobs."""
