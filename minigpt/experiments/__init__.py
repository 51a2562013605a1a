"""Building and running requests: compare, sweep, score, ablate, and what the page shows."""
