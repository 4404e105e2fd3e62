"""Example pairs: loading, registration, splits and augmentation."""
