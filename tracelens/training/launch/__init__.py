"""`tracelens run`: tracelens inside an unchanged training command, switched on through the environment."""
