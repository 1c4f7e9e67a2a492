"""A simulated GPU node. Only the readings are made up: they go through the real analysis."""
