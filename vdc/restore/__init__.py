"""Restore Full Size: transfers a low-resolution edit to its full-resolution original."""
