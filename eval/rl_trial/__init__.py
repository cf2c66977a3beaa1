"""Does RL learn? A miniature Sudoku solver, three methods and three seeds, on a CPU."""
