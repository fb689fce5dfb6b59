"""What each operator does on CUDA that fake CPU tensors do not show."""
