"""Every attack, behind one interface. `registry.py` lists them."""
