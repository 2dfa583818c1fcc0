"""Jobs and study files, and running them on this machine or on Ray."""
