"""Ways to lower the peak, each tried out on the recorded step. One file gives one kind."""
