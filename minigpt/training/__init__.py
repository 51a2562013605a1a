"""Training a GPT on a text, and measuring its loss."""
