"""`bench --learning`: what the kit and stock TRL each learn in the same minutes."""
