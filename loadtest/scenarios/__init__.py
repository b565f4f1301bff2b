"""Locust scenarios, against the demo stack or any deployment: `python -m loadtest.scenarios`."""
