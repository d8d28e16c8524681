"""The pieces of state that Lightning doesn't save, each with one owner. `resume/state.py` lists them."""
