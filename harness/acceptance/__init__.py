"""The acceptance that a correct engine must reach with a user's own target and drafter."""
