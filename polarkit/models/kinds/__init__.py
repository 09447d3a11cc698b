"""A file for each value of --model. Every file here is imported on first use, so none imports torch at its top."""
