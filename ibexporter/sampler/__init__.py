"""The one owner of time and threads: decides what to read when, and runs the analysis on it."""
