from importlib import metadata

collect_ignore_glob = [] if metadata.version("verl") == "0.5.0" else ["*.py"]
