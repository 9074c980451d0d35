"""Freshet's benchmarks against its peers. Start them with bench/run."""
