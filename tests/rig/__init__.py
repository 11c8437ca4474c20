"""What the tests share: small specs, real workers, and independent oracles."""
