"""The reference engine. Its plain records (settings, requests, scenario, constraints, trace, errors) need no torch."""
