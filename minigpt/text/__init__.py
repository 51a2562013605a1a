"""Reading a corpus, word lists, and the metrics of a text."""
