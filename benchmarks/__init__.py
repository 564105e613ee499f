"""One `bench_*.py` for each subject. `make bench` runs them all."""
