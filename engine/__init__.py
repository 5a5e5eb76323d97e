"""The reference engine. Its plain records (settings, requests, scenario, trace, errors) import no torch."""
