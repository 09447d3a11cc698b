"""A file for each shared task: its labels, data, scores and submissions. Every file here is imported on first use."""
