"""The logic of the comment workflow. It needs only the standard library, so a job with a token installs little."""
