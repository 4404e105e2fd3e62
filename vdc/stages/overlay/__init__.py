"""The overlay stage: logos, signatures and borders."""
