"""What code gets when it reads a value from a fake tensor."""
