"""Every use of torch's internals. Each is checked against the plain computation, which stands in if it fails."""
