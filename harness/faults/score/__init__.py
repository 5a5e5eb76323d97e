"""Running the suites against each fault, and counting what they caught."""
