"""The device types whose allocators can be recorded, each behind the `Device` protocol."""
