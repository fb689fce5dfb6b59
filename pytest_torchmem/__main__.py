"""``python -m pytest_torchmem`` is the ``torchmem`` command."""

from pytest_torchmem.cli.main import main

if __name__ == "__main__":
    main()
