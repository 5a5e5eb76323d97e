"""From the logits of every node of a tree to the target's choice at each."""
