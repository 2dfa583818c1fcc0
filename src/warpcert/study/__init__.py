"""What to run, the run store, and local and Ray execution."""
