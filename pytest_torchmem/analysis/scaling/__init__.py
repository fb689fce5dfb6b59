"""From the steps at a few sizes n to each figure as a function of n."""
