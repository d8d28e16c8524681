"""Histograms, health checks, the machine's description and the log file."""
