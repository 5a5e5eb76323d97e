"""Generated scenarios, replay files, and narrowing a failure to what it needs."""
