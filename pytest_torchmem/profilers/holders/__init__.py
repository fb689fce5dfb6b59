"""Finds what keeps tensors alive after a block. It runs only for a test that is about to fail."""
