"""Stored runs: typed settings and records, the store, and its migrations. Nothing here imports PyTorch."""
