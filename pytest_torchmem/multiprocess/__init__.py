"""Tests that span several processes: ranks, and the results of child processes."""
