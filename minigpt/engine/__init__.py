"""Runs a server's requests on its workers: engine.py -> scheduler.py -> worker.py."""
