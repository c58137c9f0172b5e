"""The runner: claims runs and hosts a pool's agents."""
