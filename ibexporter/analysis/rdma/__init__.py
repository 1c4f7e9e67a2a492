"""Whose bytes a port carried."""
