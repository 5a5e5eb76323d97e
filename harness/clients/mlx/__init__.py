"""mlx-lm's `stream_generate`, in a child process that imports whichever release it finds."""
