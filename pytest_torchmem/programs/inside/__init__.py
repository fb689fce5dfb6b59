"""The part that runs inside each Python process of the program, once that has imported torch."""
