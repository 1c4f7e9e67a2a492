"""Reads jobs' history from Prometheus, and puts each job together from its nodes."""
