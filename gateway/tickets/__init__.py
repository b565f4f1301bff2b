"""Tickets: the signed passes that open the gate, and the policy that says which ones count."""
