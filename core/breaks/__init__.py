"""`compile`: running a program as captures where it can be traced, and as plain Python between them."""
