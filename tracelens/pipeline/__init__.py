"""Loading a run: workers and the cache."""
