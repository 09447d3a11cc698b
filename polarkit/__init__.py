"""Multilingual classifiers of polarization and stereotypes."""

__version__ = "0.1.0"
