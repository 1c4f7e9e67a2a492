"""Finds the jobs, and reads their processes and sockets."""
