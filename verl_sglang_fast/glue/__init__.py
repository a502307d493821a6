"""Keeps the documented import path of verl 0.5's sharding manager. The code is in `integrations`."""
