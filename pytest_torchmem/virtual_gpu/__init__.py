"""A GPU for the CUDA build of torch that hands out address space and runs no kernel.

`activation` starts it. `library` loads the C stand-in for CUDA's libraries, `values` computes small
tensors on the CPU, and `device` tells the recorder what is special about it.
"""
