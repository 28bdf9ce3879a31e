"""The `vitpe-interp` command. Each subcommand imports torch only once it runs."""
