"""Locust scenarios, benchmarks and the fleet simulator."""
