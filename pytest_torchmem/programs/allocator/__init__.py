"""All that a program asks of CUDA's caching allocator, and how small a GPU could answer it."""
