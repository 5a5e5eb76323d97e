"""SGLang: its client, and the configuration and waivers that judge it on the bundled models."""
