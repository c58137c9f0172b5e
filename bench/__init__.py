"""Benchmarks. `make bench` runs the reference workload beside the peers."""
