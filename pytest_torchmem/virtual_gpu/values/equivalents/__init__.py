"""CPU arithmetic for the operators that only CUDA has, or whose results differ there."""
