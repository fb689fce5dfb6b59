"""The ``torchmem`` command. It never imports torch: programs run in processes of their own."""
