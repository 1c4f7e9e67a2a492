"""Whose bytes each socket carried, and to whom."""
