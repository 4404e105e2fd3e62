"""Color management: every color space declaration is reduced to an ICC profile."""
