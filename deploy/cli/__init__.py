"""The `baton` command. Commands import what is heavy when they run, so that the rest start quickly."""
