"""The kubegate command: options, configuration and wiring."""
