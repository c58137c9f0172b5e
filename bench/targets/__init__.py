"""The speed targets beyond the reference workload's, each with its figure and verdict."""
