"""Saves what the sampler reads to a file, and plays that file back. docs/recordings.md has the format."""
