"""`baton bench scale`: what the router and the schedulers cost, with a fake model behind them and no Ray."""
