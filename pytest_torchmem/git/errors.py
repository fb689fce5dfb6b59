"""The error of this package."""


class GitError(Exception):
    """git cannot give what was asked of it. The message is written for the user."""
