"""What ``simulate`` replaces in torch and in other libraries, for the length of its block."""
