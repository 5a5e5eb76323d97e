"""Plain data and helpers that every other package uses. It imports no torch and no httpx."""
