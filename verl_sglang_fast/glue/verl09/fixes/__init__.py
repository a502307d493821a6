"""A file for each of upstream's faults that we mend."""
