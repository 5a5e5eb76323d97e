"""Import paths of release 0.1.0. The code is in `clients`."""
