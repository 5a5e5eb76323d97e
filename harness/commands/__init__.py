"""One module a subcommand: a one-line docstring, `add_arguments(parser)` and `main(args)`, with late heavy imports."""
