"""The model kinds, and how each one scores text."""
