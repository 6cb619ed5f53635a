"""The release that stored files are stamped with."""

__version__ = "0.1.0"
