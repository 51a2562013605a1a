"""The Playground tab: its controls, completions and probability table."""
