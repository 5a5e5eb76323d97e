"""Any server with OpenAI's completions interface, with as much as it shows."""
