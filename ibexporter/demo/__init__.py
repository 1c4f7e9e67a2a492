"""Simulated nodes with a known truth. Only the kernel is made up: the query policy and the analysis are real."""
