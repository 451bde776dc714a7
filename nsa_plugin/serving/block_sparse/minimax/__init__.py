"""MiniMax-M3 and M3.1, whose sparse backend both selects and attends."""
