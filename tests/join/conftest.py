from tests.tickets.conftest import kubegate, stack

__all__ = ["kubegate", "stack"]
