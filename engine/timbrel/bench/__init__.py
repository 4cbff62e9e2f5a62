"""The benchmark: a standard workload, timed with Timbrel and with a baseline that mirrors the official code."""
