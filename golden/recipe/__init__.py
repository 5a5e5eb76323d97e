"""The seeded recipe for the bundled models. docs/models.md explains the design."""
