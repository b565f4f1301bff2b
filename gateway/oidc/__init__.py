"""OpenID Connect for a verifier: the keys that an issuer publishes, and the tokens they sign."""
