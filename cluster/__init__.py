"""What every part of Baton shares, and the control plane."""
