"""Checks a measurement against its budgets and its baseline, and finds what caused a change."""
