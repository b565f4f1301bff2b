"""Code for the old names that no row can express, one file per area."""
