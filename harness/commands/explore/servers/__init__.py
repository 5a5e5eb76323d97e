"""`explore` on other engines."""
