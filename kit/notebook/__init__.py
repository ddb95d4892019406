"""What a notebook needs: its set-up, the live dashboard, the playground and other views."""
