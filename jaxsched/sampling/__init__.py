"""Grids, plans, the loop that runs them, guidance and tuning."""
