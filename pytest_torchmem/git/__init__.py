"""Reads a git repository, and changes nothing in it."""
