"""verl from 0.9.0 on. `hooks` is the way in."""
