import os

# Set before huggingface_hub is imported, for the tests, the benchmarks and their subprocesses.
# A very large inherited value raises OverflowError in its HTTP client.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "1500"
