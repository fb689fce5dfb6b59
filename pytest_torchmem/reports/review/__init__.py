"""What ``torchmem diff`` and ``torchmem log`` print and write."""
