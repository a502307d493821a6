"""Which rank takes which bytes from which, and in which round."""
