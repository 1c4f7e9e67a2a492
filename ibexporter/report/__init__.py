"""Views of a snapshot for people."""
