"""The model's hot operations, behind one interface with a back end for each kind of device."""
