"""The subcommands of `baton bench`."""
