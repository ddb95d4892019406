"""What happens around each stage of a run: holding its folder, and checking what it uses."""
