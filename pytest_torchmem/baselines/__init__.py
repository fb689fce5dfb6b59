"""Baseline files: their entries, format and storage, and which entries are stale."""
