"""Spares Inductor and Triton the machine code that would never run, and the timing of it.

All that decides memory stays: tracing, fusion, scheduling and the planning of buffers.
"""
