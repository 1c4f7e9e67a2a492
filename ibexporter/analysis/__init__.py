"""Pure logic: readings in, a snapshot out. Nothing here does I/O or looks at a clock."""
