"""Views of one node's snapshot."""
