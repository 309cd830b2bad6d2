"""The experiments, which run a real pass again with one part changed. Each is written once, for all frameworks."""
