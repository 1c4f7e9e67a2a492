"""These modules find whose bytes each socket carried, and to whom."""
