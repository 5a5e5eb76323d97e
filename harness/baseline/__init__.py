"""What is right without an oracle: the scores of a server without speculation, or of a recording."""
