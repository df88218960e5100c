"""`baton plan`: searches the layouts of a GPU budget, and ranks them by simulated goodput."""
