"""verl 0.5 imports `external_lib` only in its workers. This is how they get its driver to import us too."""


class ImportingStr(str):
    """An ordinary string, except that a process which unpickles it imports this package, and so registers us."""
