"""Defaults that scoring shares with training, in a module that imports no library."""

DEFAULT_MAX_ROW_COUNT = 1_000_000
