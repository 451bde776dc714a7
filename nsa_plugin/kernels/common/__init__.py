"""What every family shares: argument checks, rounding and launching."""
