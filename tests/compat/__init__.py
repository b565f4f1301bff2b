"""Tests that programs written against release 0.1.0 keep working."""
