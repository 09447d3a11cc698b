"""Every setting, declared once: as a typed field, a command-line flag and a Python keyword."""
