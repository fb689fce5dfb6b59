"""Records real tensors with torch's profiler, and translates its results into events."""
