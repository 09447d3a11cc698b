"""The values of --method. Every file here is imported on first use."""
