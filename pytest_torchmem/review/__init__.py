"""Baselines as git has them: at a revision, between two, and over a branch's history."""
